"""Each data set's model from 20 images, its runs with objects, and their true objects."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from deciding.tasks import AERIAL, CAMVID, KVASIR, Examples, fit_folder
from mmseg_vbll import apis
from mmseg_vbll.objects.matching import labelled_objects
from mmseg_vbll.runs.folder import RunFolder
from mmseg_vbll.runs.object_verdicts import ClassVerdict, judge_objects
from quality.data_sets import NUCLEI, RETINA, binary_labels, pairs_in

TRAINING_IMAGES, VOID = 20, 255
_ROAD_SIZE = 480, 270


def _nuclei(data: Path) -> Examples:
    splits = itertools.cycle(["train", "test", "val", "test"] * 3 + ["train", "test", "train", "test"])
    for image, mask in pairs_in(data / "nuclei/fluorescence"):
        picture = Image.open(image).convert("RGB")
        yield next(splits), image.stem, picture, binary_labels(Image.open(mask), picture.size)


def _retina(data: Path) -> Examples:
    for split, (image, mask) in zip(
        ["train"] * 20 + ["val"] * 4 + ["test"] * 4, pairs_in(data / "retina"), strict=True
    ):
        picture = Image.open(image).convert("RGB").reduce(2)
        yield split, image.stem, picture, binary_labels(Image.open(mask), picture.size)


def _roads(data: Path) -> Examples:
    """CamVid teaches the known classes. The masks of `val` and `test` have 1 for an unknown object."""
    yield from (example for example in CAMVID.examples(data) if example[0] == "train")
    yield from (("known", *example[1:]) for example in CAMVID.examples(data) if example[0] == "val")
    for kind, is_val in (("anomaly", lambda index: index < 5), ("obstacle", lambda index: index % 3 == 0)):
        for index, (image, mask) in enumerate(pairs_in(data / "road_unknowns" / kind)):
            picture = Image.open(image).convert("RGB").resize(_ROAD_SIZE, Image.Resampling.BICUBIC)
            labels = np.asarray(Image.open(mask).resize(_ROAD_SIZE, Image.Resampling.NEAREST))
            yield "val" if is_val(index) else "test", f"{kind}_{image.stem}", picture, labels


def opened(root: Path) -> RunFolder:
    """A run that keeps all that it reads, for many audits."""
    run = RunFolder.open(root)
    run.record, run.objects = functools.cache(run.record), functools.cache(run.objects)
    return run


@dataclass(frozen=True)
class Case:
    """A run's objects of one `label`, with the folders of its masks and of any that number each object."""

    title: str
    run: RunFolder
    label: int
    masks: Path
    numbered_masks: Path | None

    def truth(self, name: str) -> tuple[np.ndarray, np.ndarray | None]:
        """An image's labels, and any instances."""
        mask = np.asarray(Image.open(self.masks / f"{name}.png"))
        if self.label == len(self.run.spec.classes):
            mask = np.where(mask == 1, self.label, mask * (mask == VOID))
        return mask, np.asarray(Image.open(self.numbered_masks / f"{name}.png")) if self.numbered_masks else None

    def true_objects(self, name: str) -> np.ndarray:
        mask, instances = self.truth(name)
        return labelled_objects(mask == self.label, instances)

    @functools.cached_property
    def verdicts(self) -> dict[str, dict[int, ClassVerdict]]:
        """Void counts as holding no object, so that an object there is false and every count is known."""
        truths = ((name, self.true_objects(name)) for name in self.run.table.names)
        return {
            name: {self.label: judge_objects(self.run, name, self.label, truth, truth < 0)}
            for name, truth in truths
        }


@dataclass(frozen=True)
class Task:
    """`counted` is the class whose objects are wanted, and `runs` names the splits that are reported on."""

    name: str
    classes: tuple[str, ...]
    counted: str
    examples: Callable[[Path], Examples]
    runs: dict[str, str]

    def _chosen(self, data: Path) -> Examples:
        examples = list(self.examples(data))
        train = [example for example in examples if example[0] == "train"]
        yield from (train[index * len(train) // TRAINING_IMAGES] for index in range(TRAINING_IMAGES))
        yield from (example for example in examples if example[0] != "train")

    def model(self, data: Path, work: Path) -> tuple[Path, Path]:
        """Write each split's `images` and `masks`, and fit a model, unless that is done."""
        root = work / self.name
        if not (root / "model/model.pth").exists():
            for split, name, picture, labels in self._chosen(data):
                for kind, image in (("images", picture), ("masks", Image.fromarray(labels.astype(np.uint8)))):
                    (folder := root / ("data" if split == "train" else split) / kind).mkdir(
                        parents=True, exist_ok=True
                    )
                    image.save(folder / f"{name}.png", compress_level=1)
        return fit_folder(root / "data", self.classes, root)

    def cases(self, data: Path, work: Path, split: str, counted: Sequence[str] = ()) -> list[Case]:
        """Predict on a split, unless that is done. There is a case for each `counted` class."""
        root, counted = work / self.name, counted or [self.counted]
        out, instances = root / "runs" / split, data / "nuclei_instances" if self.name == "nuclei" else None
        apis.predict(
            *self.model(data, work),
            root / split / "images",
            out,
            objects=counted,
            scale=1,
            outputs=["labels", "maps"],
        )
        run, title = opened(out), self.runs.get(split, f"{self.name}, {split}")
        return [Case(title, run, label, root / split / "masks", instances) for label in run.spec.object_names]


TASKS = {
    task.name: task
    for task in (
        Task("polyps", KVASIR.classes, "polyp", KVASIR.examples, dict(test="Kvasir", clinicdb="ClinicDB")),
        Task("nuclei", NUCLEI.classes, "nucleus", _nuclei, dict(test="Nuclei")),
        Task("dubai", AERIAL.classes, "building", AERIAL.examples, dict(test="Buildings")),
        Task("roads", CAMVID.classes, "unknown", _roads, dict(test="Road unknowns")),
        Task("retina", RETINA.classes, "vessel", _retina, dict(test="Vessels")),
    )
}
