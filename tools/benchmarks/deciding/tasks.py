"""The benchmark's data sets, and a model of each from `init --backbone dinov2-small` and `fit`."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from mmseg_vbll import apis
from mmseg_vbll.io.listing import read_run
from mmseg_vbll.runs.folder import RunFolder
from quality.data_sets import DUBAI, NUCLEI, POLYPS, binary_labels, dubai_labels, pairs_in

_CHIP, _POLYP_SIZE = 252, (256, 256)
_CAMVID = (
    "sky",
    "building",
    "pole",
    "road",
    "pavement",
    "tree",
    "sign",
    "fence",
    "car",
    "pedestrian",
    "bicyclist",
)

#: A split's name, an image's name, its picture, and its class indices with 255 for void.
Examples = Iterator[tuple[str, str, Image.Image, np.ndarray]]


def _polyps(data: Path) -> Examples:
    splits = ["train"] * 200 + ["val"] * 100 + ["test"] * 200
    others = zip(itertools.repeat("clinicdb"), pairs_in(data / "polyps/clinicdb"))
    for split, (image, mask) in (*zip(splits, pairs_in(data / "polyps/kvasir"), strict=True), *others):
        picture = Image.open(image).convert("RGB").resize(_POLYP_SIZE, Image.Resampling.BICUBIC)
        yield split, image.stem, picture, binary_labels(Image.open(mask), _POLYP_SIZE)


def _camvid(data: Path) -> Examples:
    for split, step in (("train", 6), ("val", 2), ("test", 1)):
        for image in sorted((data / "camvid" / split).iterdir())[::step]:
            labels = np.asarray(Image.open(data / "camvid" / f"{split}annot" / f"{image.stem}.png"))
            yield split, image.stem, Image.open(image), np.where(labels < len(_CAMVID), labels, 255)


def _dubai(data: Path) -> Examples:
    """Whole images are too few to audit, so they are cut into chips. No tile is in two splits."""
    for tile, split in enumerate(["train"] * 3 + ["val", "test", "test"], start=1):
        for image, mask in pairs_in(data / f"dubai/Tile {tile}"):
            picture = Image.open(image).convert("RGB")
            labels = dubai_labels(Image.open(mask), picture.size)
            for top, left in itertools.product(*(range(0, side - _CHIP + 1, _CHIP) for side in labels.shape)):
                chip = labels[top : top + _CHIP, left : left + _CHIP]
                if (chip != 255).mean() > 0.5:
                    box = (left, top, left + _CHIP, top + _CHIP)
                    yield split, f"tile{tile}_{image.stem}_{top}_{left}", picture.crop(box), chip


def _nuclei(data: Path) -> Examples:
    """At most the top left 256×256 pixels of each."""
    splits = itertools.cycle(["train", "test", "val"])
    for kind in ("fluorescence", "histology"):
        for image, mask in pairs_in(data / "nuclei" / kind):
            picture = Image.open(image).convert("RGB")
            labels = binary_labels(Image.open(mask), picture.size)[:256, :256]
            yield (
                kind if kind == "histology" else next(splits),
                image.stem,
                picture.crop((0, 0, labels.shape[1], labels.shape[0])),
                labels,
            )


def road_scenes(data: Path, kind: str, work: Path) -> Path:
    """A folder of them at CamVid's width."""
    (folder := work / "road_scenes" / kind).mkdir(parents=True, exist_ok=True)
    for image in (data / "road_unknowns" / kind / "images").iterdir():
        Image.open(image).convert("RGB").resize((480, 270), Image.Resampling.BICUBIC).save(
            folder / f"{image.stem}.png"
        )
    return folder


def fit_folder(data: Path, classes: Sequence[str], root: Path) -> tuple[Path, Path]:
    """The config and checkpoint of a model of `data`, which is made in `root` unless it is there."""
    if not (root / "model/model.pth").exists():
        named = [f"{label}={value}" for value, label in enumerate(classes)]
        apis.init(data, root / "config.py", backbone="dinov2-small", classes=named, void=[255], overwrite=True)
        apis.fit(root / "config.py", None, root / "model", overwrite=True)
    return root / "model/config.py", root / "model/model.pth"


def scored_run(model: tuple[Path, Path], images: Path, masks: Path | None, out: Path) -> RunFolder:
    if not read_run(out).get("complete"):
        apis.predict(*model, images, out, labels=masks, outputs=["labels"])
    return RunFolder.open(out)


@dataclass(frozen=True)
class Task:
    """`runs` names the splits that figures are reported on."""

    name: str
    classes: tuple[str, ...]
    examples: Callable[[Path], Examples]
    runs: dict[str, str]

    def folder(self, work: Path, split: str) -> Path:
        """It holds `images` and `masks`. Only `train` and `val` lie where `init` looks."""
        return work / self.name / ("data" if split in ("train", "val") else "held_out") / split

    def prepare(self, data: Path, work: Path) -> None:
        """Write every split's images and masks."""
        for split, name, picture, labels in self.examples(data):
            for kind, image in (("images", picture), ("masks", Image.fromarray(labels.astype(np.uint8)))):
                (self.folder(work, split) / kind).mkdir(parents=True, exist_ok=True)
                image.save(self.folder(work, split) / kind / f"{name}.png", compress_level=1)

    def fitted(self, data: Path, work: Path) -> tuple[Path, Path]:
        """The model's config and checkpoint."""
        root = work / self.name
        if not (root / "model/model.pth").exists():
            self.prepare(data, work)
        return fit_folder(root / "data", self.classes, root)

    def run(self, data: Path, work: Path, split: str) -> RunFolder:
        model, folder = self.fitted(data, work), self.folder(work, split)
        return scored_run(model, folder / "images", folder / "masks", work / self.name / "runs" / split)


KVASIR = Task("polyps", POLYPS.classes, _polyps, dict(test="Kvasir", clinicdb="ClinicDB"))
AERIAL = Task("dubai", DUBAI.classes, _dubai, dict(test="Dubai"))
CAMVID = Task("camvid", _CAMVID, _camvid, dict(test="CamVid"))
CELLS = Task("nuclei", NUCLEI.classes, _nuclei, dict(test="Fluorescence", histology="Histology"))
