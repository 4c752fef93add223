"""`DecodedImage`, an image file's stored values and tags, and the size limit that every format shares."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.band_tags import Band

#: Larger files are refused from their headers. With more than four bands, the limit falls in proportion.
MAX_PIXELS = 250_000_000


@dataclass(frozen=True)
class DecodedImage:
    """A file's content.

    Attributes:
        values: H×W, or H×W×C, in the file's own number type. Colours are in RGB order.
        alpha: H×W, if the file has that channel.
        palette: the N×3 colours, if `values` are indices.
        orientation: the EXIF orientation that was undone. 1 is upright.
        lossy: whether its compression changes values.
        inverted: whether low values are shown white, as in a WhiteIsZero TIFF.
        is_picture: whether the file calls its bands grey or RGB.
        alpha_is_band: whether `alpha` holds measurements. Many TIFF writers call any fourth band alpha.
        georeferenced: whether the file, or one beside it, says where on earth it lies.
        bands: each band's tags, alpha last, or one for all. Empty for an array, which is taken as it is.
        band_no_data: the value that marks each band's missing pixels, or None. Empty if GDAL did not read it.
        valid: H×W, false where GDAL's mask of all bands marks missing pixels.
    """

    values: np.ndarray
    alpha: np.ndarray | None = None
    palette: np.ndarray | None = None
    orientation: int = 1
    lossy: bool = False
    inverted: bool = False
    is_picture: bool = True
    alpha_is_band: bool = False
    georeferenced: bool = False
    bands: tuple[Band, ...] = ()
    band_no_data: tuple[float | None, ...] = ()
    valid: np.ndarray | None = None

    @property
    def band_count(self) -> int:
        """Without alpha."""
        return 3 if self.palette is not None else 1 if self.values.ndim == 2 else self.values.shape[2]

    @property
    def no_data(self) -> float | None:
        """The first band's."""
        return self.band_no_data[0] if self.band_no_data else None

    def with_data(
        self, numbers: Sequence[int] = (), no_data: float | None = None, by_value: bool = True
    ) -> np.ndarray | None:
        """H×W, false where these bands have no data. None if every pixel has some.

        Args:
            numbers: the bands, counted from 1. By default all but alpha.
            no_data: a no-data value in place of that of each band.
            by_value: whether to count a no-data value that could be a mask's label.
        """
        planes: list[Any] = [*np.atleast_3d(self.values).transpose(2, 0, 1), self.alpha]
        numbers = numbers if numbers and self.palette is None else range(1, len(planes))
        missing = [] if self.valid is None else [~self.valid]
        missing_if_all: list[np.ndarray] = []
        # In a photograph, transparency is dropped. In an orthophoto it marks where no picture was taken.
        if self.alpha is not None and self.georeferenced and not (len(planes) in numbers or self.alpha_is_band):
            missing.append(self.alpha == 0)
        for number in numbers:
            plane = planes[number - 1]
            value = dict(enumerate(self.band_no_data, start=1)).get(number) if no_data is None else no_data
            if plane.dtype.kind == "f":
                missing.append(~np.isfinite(plane))
            if value is not None and (by_value or not (abs(value) < 2**31 and value == int(value))):
                # One band of a real pixel may well be 0, or a saturated byte, so there all must agree.
                (missing_if_all if value == 0 or plane.itemsize == 1 else missing).append(_equal(plane, value))
        if missing_if_all:
            missing.append(functools.reduce(np.logical_and, missing_if_all))
        valid = ~functools.reduce(np.logical_or, missing) if missing else None
        return None if valid is None or valid.all() else valid


def _equal(values: np.ndarray, no_data: float) -> np.ndarray:
    """As in GDAL, floats need only be close: the lowest float32 is often written as -3.40282e+38."""
    if values.dtype.kind != "f":
        return values == float(no_data)
    gap = abs(no_data) * (1e-5 if abs(no_data) > 1e30 else 5e-7)
    with np.errstate(over="ignore", invalid="ignore"):
        return (values >= no_data - gap) & (values <= no_data + gap)


def upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """Rotate and flip an array that is stored with that EXIF orientation. Those from 5 swap the axes."""
    values = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
    return values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def is_transparency(alpha: np.ndarray) -> bool:
    """Whether most pixels are wholly clear or wholly opaque, as they are not in a band of measurements."""
    opaque = np.iinfo(alpha.dtype).max if alpha.dtype.kind in "iu" else 1
    # GDAL's own masks are 255 in any number type.
    return 2 * int(np.count_nonzero((alpha == 0) | (alpha == opaque) | (alpha == 255))) > alpha.size


def check_size(path: Path, pixels: float, bands: int = 1, pages: int = 1) -> None:
    limit = 4 * MAX_PIXELS // max(bands, 4)
    if pixels > limit:
        reason = f", the limit for {bands} bands" if bands > 4 else ""
        raise DataError(
            f"{path} has more than {limit // 10**6} megapixels{reason}. Cut it into tiles, or shrink it. Only "
            "`predict` takes more: from a TIFF, without --labels, and with a test pipeline "
            "that neither resizes nor pads (--native-size leaves out resizing)."
        )
    if pages > 1:
        raise DataError(
            f"{path} has {pages} pages or frames. Save each as a file of its own or, if they are one image's "
            "bands, save them as one page: in tifffile, with planarconfig='contig' or 'separate'."
        )
