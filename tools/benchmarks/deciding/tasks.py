"""The benchmark's data sets, and a model of each from `init --backbone dinov2-small` and `fit`."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from mmseg_vbll import apis
from quality.data_sets import DUBAI, POLYPS, binary_labels, dubai_labels, pairs_in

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

    def fitted(self, data: Path, work: Path) -> tuple[Path, Path]:
        """The model's config and checkpoint."""
        root = work / self.name
        if not (root / "model/model.pth").exists():
            for split, name, picture, labels in self.examples(data):
                for kind, image in (("images", picture), ("masks", Image.fromarray(labels.astype(np.uint8)))):
                    (self.folder(work, split) / kind).mkdir(parents=True, exist_ok=True)
                    image.save(self.folder(work, split) / kind / f"{name}.png", compress_level=1)
            classes = [f"{label}={value}" for value, label in enumerate(self.classes)]
            config = root / "config.py"
            apis.init(root / "data", config, backbone="dinov2-small", classes=classes, void=[255], overwrite=True)
            apis.fit(config, None, root / "model", overwrite=True)
        return root / "model/config.py", root / "model/model.pth"


TASKS = (
    Task("polyps", POLYPS.classes, _polyps, dict(test="Kvasir", clinicdb="ClinicDB")),
    Task("dubai", DUBAI.classes, _dubai, dict(test="Dubai")),
    Task("camvid", _CAMVID, _camvid, dict(test="CamVid")),
)
