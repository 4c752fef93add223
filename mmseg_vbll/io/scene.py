"""Read a large TIFF a window at a time, with the values that decoding all of it gives."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from mmseg_vbll.io.decoded_image import DecodedImage, is_transparency
from mmseg_vbll.io.decoding import open_header, wrap_decode_errors
from mmseg_vbll.io.geotiff import gdal_mask, open_raster
from mmseg_vbll.io.image_format import ImageFormat, Raster
from mmseg_vbll.io.pixel_values import every_nth, mean_pixel, sample_step

# The rows and columns that a pass over the whole scene reads at a time.
_PASS_BLOCK = 512, 4096


def blocks_of(size: tuple[int, int], step: int) -> Iterator[tuple[slice, slice]]:
    """The rows and columns of blocks that cover an image, and that all start at multiples of `step`."""
    sides = (step * math.ceil(side / step) for side in _PASS_BLOCK)
    rows, columns = (
        [slice(start, min(start + side, length)) for start in range(0, length, side)]
        for length, side in zip(size, sides, strict=True)
    )
    return itertools.product(rows, columns)


@dataclasses.dataclass(frozen=True)
class SceneFile:
    """A TIFF that can be read by window. `header` has no pixels."""

    path: Path
    header: DecodedImage
    size: tuple[int, int]

    @classmethod
    def at(cls, path: Path) -> "SceneFile | None":
        """None if the file is of another kind. This reads only the header."""
        with open_header(path) as header:
            tiff = header.tiff
            # GDAL takes only names that are UTF-8.
            if tiff and tiff.gdal_decodes and tiff.pages == header.orientation == 1 and str(path).isprintable():
                return cls(path, dataclasses.replace(tiff.without_pixels(), **header.stated), tiff.size)
        return None

    @contextmanager
    def open(self, image_format: ImageFormat) -> Iterator["Scene"]:
        """Raises DataError if its bands or its values do not suit, or any of it is damaged."""
        with ExitStack() as stack:
            with wrap_decode_errors(self.path):
                file = stack.enter_context(open_raster(self.path, driver="GTiff"))
            yield Scene(self, file, image_format)


class Scene:
    """An open SceneFile. It has the `size` and `part` of a Raster."""

    def __init__(self, source: SceneFile, file: Any, image_format: ImageFormat) -> None:
        self._path, self._header, self.size = source.path, source.header, source.size
        self._file, self._format = file, image_format
        step = sample_step(math.prod(self.size))
        if self._header.alpha is not None:
            blocks = (
                self._all_bands(*block)[::step, ::step, -1].flatten() for block in blocks_of(self.size, step)
            )
            is_band = not is_transparency(np.concatenate(list(blocks)))
            self._header = dataclasses.replace(self._header, alpha_is_band=is_band)
        self._numbers = image_format.numbers_in(self._header, self._path)
        # The step depends on how many pixels hold data, which only a first pass tells.
        self.sample, valid_count = self._sampled(step)
        if sample_step(valid_count) != step:
            self.sample, _ = self._sampled(sample_step(valid_count))
        self._conversion = image_format.unit_conversion(self._header, self._numbers, self.sample, None, self._path)
        sample = self._conversion(self.sample) if self._conversion else self.sample
        self._scaled_sample = image_format.convert(sample, None, self._path)[:, 0]
        self._fill = mean_pixel(self._scaled_sample)

    def _all_bands(self, rows: slice, columns: slice) -> np.ndarray:
        """H×W×C, with alpha."""
        with wrap_decode_errors(self._path):
            return self._file.read(window=_window(rows, columns)).transpose(1, 2, 0)

    def _chosen_bands(self, rows: slice, columns: slice) -> tuple[np.ndarray, np.ndarray | None]:
        values, alpha = self._all_bands(rows, columns), None
        if self._header.alpha is not None:
            values, alpha = values[..., :-1], values[..., -1]
        with wrap_decode_errors(self._path):
            valid = gdal_mask(self._file, _window(rows, columns))
        values = values[..., 0] if self._header.values.ndim == 2 else values
        window = dataclasses.replace(self._header, values=values, alpha=alpha, valid=valid)
        return self._format.chosen_bands(window, self._numbers)

    def _sampled(self, step: int) -> tuple[np.ndarray, int]:
        """P×1×C stored values of every `step`-th row and column, and how many of all pixels hold data."""
        samples, count = [], 0
        for block in blocks_of(self.size, step):
            values, valid = self._chosen_bands(*block)
            samples.append(every_nth(values, valid, step).copy())
            count += math.prod(values.shape[:2]) if valid is None else int(np.count_nonzero(valid))
        return np.concatenate(samples)[:, None], count

    def part(self, rows: slice, columns: slice) -> Raster:
        values, valid = self._chosen_bands(rows, columns)
        values = self._format.scaled(self._conversion(values) if self._conversion else values)
        if valid is not None:
            values = np.where(valid[..., None], values, self._fill)
        return Raster(~values if self._header.inverted and not self._format.mean else values, valid)

    def picture(self, rows: slice, columns: slice) -> np.ndarray:
        """With the contrast of the whole scene."""
        return self._format.picture(self.part(rows, columns), self._scaled_sample)


def _window(rows: slice, columns: slice) -> tuple[tuple[int, int], tuple[int, int]]:
    return (rows.start, rows.stop), (columns.start, columns.stop)
