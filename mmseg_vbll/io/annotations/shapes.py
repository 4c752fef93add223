"""Rasterise one image's shapes. Where they overlap, the smaller is on top; the rest is background, or void."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.text_files import parsing

#: Height and width.
Size = tuple[int, int]
#: The value drawn for a shape that is to be ignored. The background is 0.
VOID = 255
# In pixels. Drawing follows all of an outline, even beyond the image, and pycocotools holds it in memory.
_MAX_OUTLINE, _MAX_OUTSIDE = 4e6, 1e6


class Patch(NamedTuple):
    """A shape's pixels: `inside` is a boolean array, whose first pixel lies at row `top` and column `left`."""

    top: int
    left: int
    inside: np.ndarray

    def first_pixel(self) -> tuple[int, int]:
        """A row and column of the image that lie inside."""
        row, column = divmod(int(self.inside.argmax()), self.inside.shape[1])
        return self.top + row, self.left + column


def _perimeter(points: np.ndarray) -> float:
    return float(np.abs(points - np.roll(points, 1, axis=0)).sum())


def check_outlines(outlines: Iterable[np.ndarray], size: Size) -> None:
    """Refuse an image's outlines if they would take too long to draw. Each is N×2, x and y in pixels."""
    outside = total = 0.0
    for points in outlines:
        if not np.isfinite(points).all():
            raise ValueError("a shape has a coordinate that is no number")
        length = _perimeter(points)
        outside += length - _perimeter(points.clip(0, size[::-1]))
        total += length
        too_long = max(length + np.abs(points).max(initial=0), total - 4 * size[0] * size[1]) > _MAX_OUTLINE
        if too_long or outside > _MAX_OUTSIDE:
            raise ValueError("its shapes reach far outside the image, or their outlines are too long")


def box_around(points: np.ndarray, size: Size, margin: float = 0) -> list[int]:
    """Left, top, right and bottom, within the image and never empty. The last two are exclusive."""
    first = np.clip(points.min(0) - margin, 0, np.subtract(size[::-1], 1)).astype(int)
    return [*first.tolist(), *np.clip(points.max(0) + margin + 1, first + 1, size[::-1]).astype(int).tolist()]


@dataclass(frozen=True)
class ShapeAnnotation:
    """An image's shapes in the annotation file `path`. It stands where a mask file would.

    If it is `partial`, what no shape covers is void.
    """

    path: Path
    partial: bool = field(default=False, kw_only=True)

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    def shapes(self, size: Size) -> Iterable[tuple[int, Patch]]:
        """Each shape's mask value and region, in an image of this size."""
        raise NotImplementedError

    def read_bytes(self) -> bytes:
        """Bytes that change when this image's shapes do."""
        return self.path.read_bytes()

    def check_size(self, stated: Sequence[str | float | None], size: Size) -> None:
        """Refuse shapes that were drawn on another size. Files may state a side as text, or leave it null or 0."""
        recorded = tuple(int(float(side or 0)) or actual for side, actual in zip(stated, size, strict=True))
        if recorded != size:
            rotated = "If the photo has an EXIF rotation, set `mask_orientation`, or init's --mask-orientation."
            raise DataError(
                f"{self} was drawn on {recorded[1]}×{recorded[0]} pixels, but the image is {size[1]}×{size[0]}. "
                + (rotated if recorded == size[::-1] else "Use the image that was labelled.")
            )

    def draw(self, size: Size, numbered: bool = False) -> np.ndarray:
        """H×W mask values or, if `numbered`, the number from 1 of each pixel's top shape, and 0 for none."""
        values = np.zeros(size, np.int32) if numbered else np.full(size, VOID if self.partial else 0, np.uint8)
        # For each pixel, the area outside its top shape. With this, only one shape is held at a time.
        top_uncovered = np.zeros(size, np.min_scalar_type(values.size))
        with parsing(self, "shapes"):
            for number, (value, (top, left, inside)) in enumerate(self.shapes(size), 1):
                box = np.s_[top : top + inside.shape[0], left : left + inside.shape[1]]
                uncovered = values.size - int(np.count_nonzero(inside))
                on_top = inside & (top_uncovered[box] <= uncovered)
                np.copyto(values[box], number if numbered else value, where=on_top)
                np.copyto(top_uncovered[box], uncovered, where=on_top, casting="unsafe")
        return values
