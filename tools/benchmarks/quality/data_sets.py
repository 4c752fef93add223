"""Copies of the benchmark's data sets, all in one layout: `SPLIT/images` and `SPLIT/masks` of class indices."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageColor

_DUBAI = dict(building="#3C1098", land="#8429F6", road="#6EC1E4", vegetation="#FEDD3A", water="#E2A929")
_VOID = 255

#: A split's name, an image, and its mask.
Files = Iterator[tuple[str, Path, Path]]


def binary_labels(mask: Image.Image, size: tuple[int, int]) -> np.ndarray:
    grey = np.asarray(mask.convert("L"))
    foreground = (grey > (127 if grey.max() > 1 else 0)).astype(np.float32)
    return (cv2.resize(foreground, size, interpolation=cv2.INTER_AREA) >= 0.5).astype(np.uint8)


def dubai_labels(mask: Image.Image, size: tuple[int, int]) -> np.ndarray:
    colours = np.asarray(mask.convert("RGB").resize(size, Image.Resampling.NEAREST))
    labels = np.full(colours.shape[:2], _VOID, np.uint8)
    for label, colour in enumerate(_DUBAI.values()):
        labels[(colours == ImageColor.getrgb(colour)).all(2)] = label
    return labels


def pairs_in(folder: Path, masks: str = "masks") -> list[tuple[Path, Path]]:
    return list(zip(sorted((folder / "images").iterdir()), sorted((folder / masks).iterdir()), strict=True))


def _in_order(pairs: list[tuple[Path, Path]], **counts: int) -> Files:
    splits = [split for split, count in counts.items() for _ in range(count)]
    return ((split, *pair) for split, pair in zip(splits, pairs, strict=True))


def _polyps(data: Path) -> Files:
    yield from _in_order(pairs_in(data / "polyps/kvasir"), train=300, val=100, test=100)
    yield from (("clinicdb", *pair) for pair in pairs_in(data / "polyps/clinicdb"))


def _dubai(data: Path) -> Files:
    for tile, split in enumerate(["train"] * 4 + ["val", "test"], start=1):
        yield from ((split, *pair) for pair in pairs_in(data / f"dubai/Tile {tile}"))


def _nuclei(data: Path) -> Files:
    yield from _in_order(pairs_in(data / "nuclei/fluorescence"), train=40, val=8, test=16)
    yield from (("histology", *pair) for pair in pairs_in(data / "nuclei/histology"))


def _retina(data: Path) -> Files:
    # Each child's two eyes follow each other, and so share a split.
    yield from _in_order(pairs_in(data / "retina"), train=16, val=4, test=8)
    yield from (("second_observer", *pair) for pair in pairs_in(data / "retina", "masks_2nd")[-8:])


@dataclass(frozen=True)
class DataSet:
    """`size` gives a copy's width and height from the original's. `steps` is the first network's schedule."""

    name: str
    classes: tuple[str, ...]
    files: Callable[[Path], Files]
    size: Callable[[int, int], tuple[int, int]]
    labels: Callable[[Image.Image, tuple[int, int]], np.ndarray]
    steps: int

    def prepared(self, data: Path, work: Path) -> Path:
        root = work / self.name / "data"
        if not (root / "done").exists():
            for split, image, mask in self.files(data):
                picture = Image.open(image).convert("RGB")
                size, name = self.size(*picture.size), f"{image.parents[1].name}_{image.stem}.png".replace(" ", "")
                for kind in ("images", "masks"):
                    (root / split / kind).mkdir(parents=True, exist_ok=True)
                picture.resize(size, Image.Resampling.BICUBIC).save(root / split / "images" / name)
                Image.fromarray(self.labels(Image.open(mask), size)).save(root / split / "masks" / name)
            (root / "done").touch()
        return root


def _half(width: int, height: int) -> tuple[int, int]:
    return width // 2, height // 2


POLYPS = DataSet("polyps", ("background", "polyp"), _polyps, lambda *_: (256, 256), binary_labels, 600)
DUBAI = DataSet("dubai", tuple(_DUBAI), _dubai, _half, dubai_labels, 400)
NUCLEI = DataSet("nuclei", ("background", "nucleus"), _nuclei, lambda *size: size, binary_labels, 200)
RETINA = DataSet("retina", ("background", "vessel"), _retina, _half, binary_labels, 400)
