"""Write predicted labels as a PNG or a GeoTIFF."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mmseg_vbll.files.atomic import atomic_write
from mmseg_vbll.files.geotiff import Grid, write_geotiff
from mmseg_vbll.outputs.no_data import no_data_label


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
        self._classes, self._palette = classes, palette
        self._values = None if values is None else np.array(values)
        self.no_data: Any = no_data_label(len(classes))
        if self._values is not None:
            free = (value for value in (*range(255, -1, -1), 65535) if value not in self._values)
            self.no_data = np.broadcast_to(next(free), self._values.shape[1:]).tolist()

    def write_png(self, path: Path, labels: np.ndarray) -> None:
        count = len(self._classes)
        has_holes = bool(labels.max() >= count)
        if self._values is not None:
            table = _narrowed(np.array([*self._values, *[self.no_data] * has_holes]))
            picture = Image.fromarray(table[np.minimum(labels, count) if has_holes else labels])
        elif count + has_holes <= 256:
            picture = Image.fromarray(labels.astype(np.uint8))
            colours = [*self._palette, *[(0, 0, 0)] * (256 - count if has_holes else 0)]
            picture.putpalette([value for colour in colours for value in colour])
        else:
            picture = Image.fromarray(labels.astype(np.uint16))
        clear: dict[str, Any] = dict(transparency=self.no_data) if has_holes and picture.mode == "P" else {}
        with atomic_write(path) as file:
            # Pillow would pack a short palette into 1 to 4 bits a pixel, which some readers rescale.
            picture.save(file, "PNG", bits=8, **clear)

    def write_geotiff(self, path: Path, labels: np.ndarray, grid: Grid) -> None:
        """One band with a colour table. Colours in `values` go into that table."""
        count, colours = len(self._classes), self._palette
        numbers = [*range(count), no_data_label(count)]
        if self._values is not None and self._values.ndim == 1:
            numbers = [*self._values.tolist(), self.no_data]
        elif self._values is not None:
            colours = self._values.tolist()
        band = _narrowed(np.array(numbers))[np.minimum(labels, count)]
        names = {f"CLASS_{number}": name for number, name in zip(numbers, self._classes, strict=False)}
        write_geotiff(path, grid, dict(labels=band), numbers[-1], dict(zip(numbers, colours, strict=False)), names)
