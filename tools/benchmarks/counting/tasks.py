"""Each data set's 20 training images, and its `val` and `test` images with a number on each true object."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from deciding.tasks import AERIAL, CAMVID, KVASIR, Examples, fit_folder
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
    """CamVid teaches the known classes. The other masks have 1 for an unknown object."""
    yield from (example for example in CAMVID.examples(data) if example[0] == "train")
    for kind, split in (("anomaly", "val"), ("obstacle", "test")):
        for image, mask in pairs_in(data / "road_unknowns" / kind):
            picture = Image.open(image).convert("RGB").resize(_ROAD_SIZE, Image.Resampling.BICUBIC)
            yield (
                split,
                image.stem,
                picture,
                np.asarray(Image.open(mask).resize(_ROAD_SIZE, Image.Resampling.NEAREST)),
            )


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


TASKS = {
    task.name: task
    for task in (
        Task("polyps", KVASIR.classes, "polyp", KVASIR.examples, dict(test="Kvasir", clinicdb="ClinicDB")),
        Task("nuclei", NUCLEI.classes, "nucleus", _nuclei, dict(test="Nuclei")),
        Task("dubai", AERIAL.classes, "building", AERIAL.examples, dict(test="Buildings")),
        Task("roads", CAMVID.classes, "unknown", _roads, dict(test="Obstacles")),
        Task("retina", RETINA.classes, "vessel", _retina, dict(test="Vessels")),
    )
}
