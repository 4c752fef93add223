"""Rasterise one image's shapes. Where they overlap, the smaller is on top; the rest is background."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from mmseg_vbll.errors import DataError
from mmseg_vbll.files.annotations.text import parsing

#: Height and width.
Size = tuple[int, int]
#: A `Patch`, or a region that is run-length encoded by pycocotools.
Region = Any
#: The value drawn for a shape that is to be ignored. The background is 0.
VOID = 255
# pycocotools allocates memory in proportion to a polygon's outline.
_MAX_OUTLINE = 4e6


class Patch(NamedTuple):
    """A region as the booleans within its bounding box."""

    top: int
    left: int
    inside: np.ndarray


def _as_patch(region: Region) -> Patch:
    if isinstance(region, Patch):
        return region
    left, top, width, height = map(int, coco_mask.toBbox(region))
    return Patch(top, left, coco_mask.decode(region)[top : top + height, left : left + width].view(bool))


def _area(region: Region) -> int:
    return int(np.count_nonzero(region.inside) if isinstance(region, Patch) else coco_mask.area(region))


def check_points(points: np.ndarray) -> None:
    # Written so that NaN fails too.
    if not np.abs(np.diff(points, axis=0, prepend=0)).sum() < _MAX_OUTLINE:
        raise ValueError("a shape has coordinates far outside the image")


def polygon_region(parts: Sequence[np.ndarray], size: Size) -> Region:
    """The union of polygons, each an N×2 array of x and y in pixels."""
    for points in parts:
        check_points(points)
    # Two points enclose nothing, and pycocotools would take them for a box.
    outlines = [points.ravel().tolist() for points in parts if len(points) > 2] or [[0.0] * 6]
    return coco_mask.merge(coco_mask.frPyObjects(outlines, *size))


@dataclass(frozen=True)
class Drawing:
    """An image's shapes in the annotation file `path`. It stands where a mask file would."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    def shapes(self, size: Size) -> Iterable[tuple[int, Region]]:
        """Each shape's mask value and region, in an image of this size."""
        raise NotImplementedError

    def read_bytes(self) -> bytes:
        """Bytes that change when this image's shapes do."""
        return self.path.read_bytes()

    def check_size(self, recorded: Size, size: Size) -> None:
        if recorded != size:
            turned = "If the photo has an EXIF rotation, set `mask_orientation`, or init's --mask-orientation."
            raise DataError(
                f"{self} was drawn on {recorded[1]}×{recorded[0]} pixels, but the image is {size[1]}×{size[0]}. "
                + (turned if recorded == size[::-1] else "Use the image that was labelled.")
            )

    def draw(self, size: Size) -> np.ndarray:
        """H×W mask values."""
        with parsing(self, "shapes"):
            shapes = list(self.shapes(size))
        # Column by column, as pycocotools decodes.
        values = np.zeros(size, np.uint8, order="F")
        for value, region in sorted(shapes, key=lambda shape: -_area(shape[1])):
            top, left, inside = _as_patch(region)
            np.copyto(values[top : top + inside.shape[0], left : left + inside.shape[1]], value, where=inside)
        return np.ascontiguousarray(values)
