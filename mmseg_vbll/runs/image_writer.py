"""Write one image's labels and maps, from the whole prediction or from its parts."""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from mmseg_vbll.io import decoded
from mmseg_vbll.io.geotiff import Grid, geotiff_writer
from mmseg_vbll.maps import MAPS
from mmseg_vbll.runs.image_result import Block, ImageResult
from mmseg_vbll.runs.label_files import LabelFiles
from mmseg_vbll.runs.no_data import mark_no_data
from mmseg_vbll.runs.npz import npz_writer
from mmseg_vbll.runs.run_files import GEOTIFF, RunFiles


def has_only_tiffs(size: Sequence[int]) -> bool:
    """A PNG and an `.npz` can only be read whole, so an image that is too large for that gets neither."""
    return math.prod(size) > decoded.MAX_PIXELS


class ImageWriter(ExitStack):
    """`add` each part once, from one thread at a time. The files get their names when the `with` block ends.

    With a `grid`, the labels and maps are written as GeoTIFFs too.

    Attributes:
        result: what the parts add up to.
    """

    def __init__(
        self,
        files: RunFiles,
        labels: LabelFiles,
        outputs: Collection[str],
        name: str,
        size: tuple[int, int],
        grid: Grid | None,
    ) -> None:
        super().__init__()
        self._files, self._labels, self._outputs, self.name = files, labels, outputs, name
        self.grid = grid or (Grid(size, None, None) if has_only_tiffs(size) else None)
        self.result = ImageResult(size, len(labels.classes), files.run["background"])
        self._writers: list[tuple[str, Callable[[int, int, Any], None]]] | None = None

    def _open(self, bands: Sequence[str]) -> list[tuple[str, Callable[[int, int, Any], None]]]:
        """Each file's `write`, with the name of what it takes."""
        size, labels, writers = self.result.size, self._labels, list[tuple[str, Any]]()

        def path(kind: str, suffix: str | None = None) -> Any:
            return self._files.path(kind, self.name, suffix)

        if "maps" in self._outputs and not has_only_tiffs(size):
            writers.append(("arrays", npz_writer(path("maps"), size)))
        if "maps" in self._outputs and self.grid:
            writers.append(("bands", geotiff_writer(path("maps", GEOTIFF), self.grid, bands, np.float32, np.nan)))
        if "labels" in self._outputs and not has_only_tiffs(size):
            writers.append(("labels", labels.png_writer(path("labels"), size)))
        if "labels" in self._outputs and self.grid:
            writers.append(("labels", labels.geotiff_writer(path("labels", GEOTIFF), self.grid)))
        return [(takes, self.enter_context(writer)) for takes, writer in writers]

    def add(self, part: Block) -> None:
        arrays = mark_no_data(part.arrays, part.valid, len(self._labels.classes))
        self.result.add(replace(part, arrays=arrays))
        maps = {name: values for name, values in arrays.items() if name in MAPS}
        probs = enumerate(zip(self._labels.classes, arrays.get("probs", ()), strict=False))
        bands = maps | {f"probs_{index}_{label}": values for index, (label, values) in probs}
        stored = maps | (dict(probs=arrays["probs"]) if "probs" in arrays else {})
        content = dict(arrays=stored, bands=bands.values(), labels=arrays.get("labels"))
        if self._writers is None:
            self._writers = self._open(list(bands))
        for takes, write in self._writers:
            write(part.top, part.left, content[takes])
