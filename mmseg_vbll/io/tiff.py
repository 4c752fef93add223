"""Decode TIFF: any number type and any number of bands. tifffile reads the layout, and more codecs than GDAL."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TiffFile

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.decoded import Decoded, check_size, is_transparency, upright

_ORIENTATION = 274
# Tie points, a transformation, a CRS, GDAL's metadata and no-data, and rational polynomial coefficients.
_GDAL_TAGS = (33922, 34264, 34735, 42112, 42113, 50844)
_GDAL_CODECS = ("NONE", "LZW", "ADOBE_DEFLATE", "DEFLATE", "PACKBITS", "ZSTD", "LZMA", "LERC", "WEBP")
_GREY = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK)
_FAX = (COMPRESSION.CCITTRLE, COMPRESSION.CCITTFAX3, COMPRESSION.CCITTFAX4)
_LOSSY = (COMPRESSION.OJPEG, COMPRESSION.JPEG, COMPRESSION.JPEG_LOSSY)


def is_tiff(path: Path) -> bool:
    """Whether it starts as a TIFF or a BigTIFF does, in either byte order."""
    with path.open("rb") as file:
        return file.read(4) in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


class Tiff:
    """A TIFF's first page. Raises ValueError if the file is cut short.

    Attributes:
        size: the height and width, as stored.
        orientation: its orientation tag.
        pages: how many pictures it has. Thumbnails, the levels of a pyramid and masks do not count.
        is_for_gdal: whether it has any of GDAL's tags, a mask, or an unusual number of bits.
    """

    def __init__(self, path: Path, file: TiffFile) -> None:
        tiff: Any = file
        page, *others = tiff.pages
        ends = (start + length for start, length in zip(page.dataoffsets, page.databytecounts, strict=True))
        if max(ends) > tiff.filehandle.size:
            raise ValueError("it is cut short")
        if page.dtype is None or page.dtype.kind not in "buif":
            raise DataError(f"{path} holds complex or unusual numbers. Save it as integers or floats.")
        self._path, self._page, self.size = path, page, (page.imagelength, page.imagewidth)
        self.orientation = int(page.tags.valueof(_ORIENTATION, 1))
        self.pages = max(1 + sum(not (other.is_reduced or other.is_mask) for other in others), page.imagedepth)
        # These formats may store a whole stack behind one page.
        if tiff.is_imagej or tiff.is_shaped or tiff.is_stk:
            stack = math.prod(tiff.series[0].shape) // page.size
            self.pages = max(self.pages, stack, (tiff.imagej_metadata or {}).get("images", 1))
        packed = page.dtype.kind == "u" and page.bitspersample != 8 * page.dtype.itemsize
        self.is_for_gdal = packed or any(tag in page.tags for tag in _GDAL_TAGS) or any(o.is_mask for o in others)

    @property
    def _needs_pillow(self) -> bool:
        """Whether it is a fax or a rare JPEG, or has colours that tifffile leaves as they are, such as CMYK."""
        page = self._page
        if page.compression == COMPRESSION.JPEG and page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR):
            return page.planarconfig == PLANARCONFIG.SEPARATE
        known = page.photometric in (*_GREY, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE)
        premultiplied = page.extrasamples == (EXTRASAMPLE.ASSOCALPHA,) and page.shaped[-1] == 4
        return (
            not known or page.compression in (*_FAX, COMPRESSION.OJPEG) or (premultiplied and page.dtype == "u1")
        )

    @property
    def gdal_decodes(self) -> bool:
        """Whether GDAL has its codec, and gives its stored values."""
        page = self._page
        jpeg = page.compression == COMPRESSION.JPEG and page.bitspersample == 8
        known = jpeg or getattr(page.compression, "name", "") in _GDAL_CODECS
        return known and page.bitspersample > 1 and not self._needs_pillow

    def header(self) -> Decoded:
        """What `decode` gives, with no pixels."""
        return self.of(np.empty((0, 0, self._page.samplesperpixel), self._page.dtype))

    def of(self, values: np.ndarray) -> Decoded:
        """Tell colours, alpha and palette indices apart, in H×W×C stored values."""
        page, alpha, palette = self._page, None, None
        colours = 1 if page.photometric in (*_GREY, PHOTOMETRIC.PALETTE) else 3
        # OpenCV writes RGBA without saying what the fourth sample is.
        marked = page.extrasamples[-1:] in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))
        if marked or (colours == 3 and values.shape[2] == 4 and not page.extrasamples):
            values, alpha = values[..., :-1], values[..., -1]
        if page.photometric == PHOTOMETRIC.PALETTE:
            if page.colormap is None:
                raise ValueError("its palette is missing")
            # The standard asks for 16 bits a colour, and some writers store 8.
            palette = (page.colormap.T >> (8 if page.colormap.max() > 255 else 0)).astype(np.uint8)
            values = values[..., :1].astype(np.uint8) if values.dtype == bool else values[..., :1]
        return Decoded(
            values[..., 0] if values.shape[2] == 1 else values,
            alpha,
            palette,
            lossy=page.compression in _LOSSY,
            inverted=page.photometric == PHOTOMETRIC.MINISWHITE,
            is_picture=values.shape[2] == colours,
            alpha_is_band=alpha is not None and not is_transparency(alpha),
        )

    def decode(self, orientation: int, dataset: Any, with_pillow: Callable[[], Decoded]) -> Decoded:
        """`dataset` is the same file in rasterio, or None."""
        page = self._page
        check_size(self._path, math.prod(self.size), page.samplesperpixel, self.pages)
        # GDAL's JPEG decoder gives other colours along edges, by a few levels.
        if dataset is not None and self.gdal_decodes and page.compression not in _LOSSY:
            values = dataset.read().transpose(1, 2, 0)
        elif not self._needs_pillow:
            # The axes are planes, depth, rows, columns and interleaved samples.
            values = page.asarray(maxworkers=1).reshape(page.shaped)[:, 0]
            values = values[0] if len(values) == 1 else values[..., 0].transpose(1, 2, 0)
        elif page.bitspersample > 8:
            raise DataError(f"{self._path} has more than 8 bits a value, and is not grey or RGB. Save it as that.")
        else:
            file, inverted = with_pillow(), page.photometric == PHOTOMETRIC.MINISWHITE
            # Pillow gives what is shown, and a mask needs what is stored.
            values = ~file.values if inverted else file.values
            return replace(file, values=values, inverted=inverted, lossy=page.compression in _LOSSY)
        return replace(self.of(upright(values, orientation)), orientation=orientation)
