"""Write predicted labels as a PNG or a GeoTIFF."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mmseg_vbll.io.atomic import atomic_write
from mmseg_vbll.io.geotiff import Grid, geotiff_writer
from mmseg_vbll.runs.block import no_data_label

#: Takes the top row, the left column and the H×W labels of a window.
Write = Callable[[int, int, np.ndarray], None]


def _narrowed(values: np.ndarray) -> np.ndarray:
    return values.astype(np.uint8 if values.max() < 256 else np.uint16)


class LabelFiles:
    """`values` has the number or RGB colour to save for each class, in place of its index.

    Attributes:
        no_data: what a PNG holds where there is no data: a number, or a grey among colours.
    """

    def __init__(
        self, classes: Sequence[str], palette: Sequence[Sequence[int]], values: Sequence[Any] | None
    ) -> None:
        self.classes, self._palette = classes, palette
        self._values = None if values is None else np.array(values)
        self.no_data: Any = no_data_label(len(classes))
        if self._values is not None:
            free = (value for value in (*range(255, -1, -1), 65535) if value not in self._values)
            self.no_data = np.broadcast_to(next(free), self._values.shape[1:]).tolist()

    @contextmanager
    def png_writer(self, path: Path, size: tuple[int, int]) -> Iterator[Write]:
        """A PNG is written in one piece, so this holds the labels until the end."""
        whole = np.empty(size, np.min_scalar_type(no_data_label(len(self.classes))))

        def write(top: int, left: int, labels: np.ndarray) -> None:
            whole[top : top + labels.shape[0], left : left + labels.shape[1]] = labels

        yield write
        self._write_png(path, whole)

    def _write_png(self, path: Path, labels: np.ndarray) -> None:
        count = len(self.classes)
        has_holes = bool(labels.max() >= count)
        if self._values is not None:
            table = _narrowed(np.array([*self._values, *[self.no_data] * has_holes]))
            picture = Image.fromarray(table[np.minimum(labels, count) if has_holes else labels])
        elif count + has_holes <= 256:
            picture = Image.fromarray(labels.astype(np.uint8, copy=False))
            colours = [*self._palette, *[(0, 0, 0)] * (256 - count if has_holes else 0)]
            picture.putpalette([value for colour in colours for value in colour])
        else:
            picture = Image.fromarray(labels.astype(np.uint16, copy=False))
        clear: dict[str, Any] = dict(transparency=self.no_data) if has_holes and picture.mode == "P" else {}
        with atomic_write(path) as file:
            # Pillow would pack a short palette into 1 to 4 bits a pixel, which some readers rescale.
            picture.save(file, "PNG", bits=8, **clear)

    @contextmanager
    def geotiff_writer(self, path: Path, grid: Grid) -> Iterator[Write]:
        """One band with a colour table. Colours in `values` go into that table."""
        count, colours = len(self.classes), self._palette
        numbers = [*range(count), no_data_label(count)]
        if self._values is not None and self._values.ndim == 1:
            numbers = [*self._values.tolist(), self.no_data]
        elif self._values is not None:
            colours = self._values.tolist()
        table, legend = _narrowed(np.array(numbers)), dict(zip(numbers, colours, strict=False))
        names = {f"CLASS_{number}": name for number, name in zip(numbers, self.classes, strict=False)}
        with geotiff_writer(path, grid, ["labels"], table.dtype, numbers[-1], legend, names) as write:
            yield lambda top, left, labels: write(top, left, [table[np.minimum(labels, count)]])
