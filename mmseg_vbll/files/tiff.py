"""Decode TIFF with tifffile: any number type and any number of bands."""

import dataclasses
import logging
import math
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TiffFile

from mmseg_vbll.errors import DataError
from mmseg_vbll.files.decoded import Decoded, check_size, is_transparency, upright

#: How a TIFF or a BigTIFF starts, in either byte order.
SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_ORIENTATION, _GDAL_METADATA, _GDAL_NO_DATA = 274, 42112, 42113
# Tie points, a transformation, a CRS, and rational polynomial coefficients.
_GEO_TAGS = (33922, 34264, 34735, 50844)
_GREY = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK)
_FAX = (COMPRESSION.CCITTRLE, COMPRESSION.CCITTFAX3, COMPRESSION.CCITTFAX4)
_LOSSY = (COMPRESSION.OJPEG, COMPRESSION.JPEG, COMPRESSION.JPEG_LOSSY)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    def is_news(record: logging.LogRecord) -> bool:
        """tifffile rejects float32's lowest value, GDAL's usual no-data, with a line for each file read."""
        return "GDAL_NODATA" not in record.getMessage()

    logger = logging.getLogger("tifffile")
    logger.addFilter(is_news)
    try:
        with TiffFile(path) as tiff:
            yield tiff
    finally:
        logger.removeFilter(is_news)


def _count_pages(tiff: Any) -> int:
    """Thumbnails, the levels of a pyramid and masks are not pages."""
    first, *others = tiff.pages
    counts = [1 + sum(not (page.is_reduced or page.is_mask) for page in others), first.imagedepth]
    # These formats may store a whole stack behind one page.
    if tiff.is_imagej or tiff.is_shaped or tiff.is_stk:
        counts += [math.prod(tiff.series[0].shape) // first.size, (tiff.imagej_metadata or {}).get("images", 1)]
    return max(counts)


def _check_whole(tiff: Any, page: Any) -> None:
    ends = (start + length for start, length in zip(page.dataoffsets, page.databytecounts, strict=True))
    if max(ends) > tiff.filehandle.size:
        raise ValueError("it is cut short")


def _stored_values(tiff: Any, page: Any) -> np.ndarray:
    """H×W×C."""
    _check_whole(tiff, page)
    # The axes are planes, depth, rows, columns and interleaved samples.
    values = page.asarray(maxworkers=1).reshape(page.shaped)[:, 0]
    return values[0] if len(values) == 1 else values[..., 0].transpose(1, 2, 0)


def _needs_conversion(page: Any) -> bool:
    """Whether the page is a fax or a rare JPEG, or has colours that tifffile leaves as they are, such as CMYK."""
    if page.compression == COMPRESSION.JPEG and page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR):
        return page.planarconfig == PLANARCONFIG.SEPARATE
    known = page.photometric in (*_GREY, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE)
    premultiplied = page.extrasamples == (EXTRASAMPLE.ASSOCALPHA,) and page.shaped[-1] == 4
    return not known or page.compression in (*_FAX, COMPRESSION.OJPEG) or (premultiplied and page.dtype == "u1")


def _band_names(page: Any) -> tuple[str, ...]:
    """GDAL's description of each band, or else its colour."""
    text = str(page.tags.valueof(_GDAL_METADATA, ""))
    names = {
        int(sample): name
        for role in ("colorinterp", "description")
        for sample, name in re.findall(rf'sample="(\d+)" role="{role}">([^<]*)<', text)
        if name != "Undefined"
    }
    return tuple(names.get(index, "") for index in range(page.samplesperpixel)) if names else ()


def _pixels(page: Any, values: np.ndarray, orientation: int) -> Decoded:
    values, alpha, palette = upright(values, orientation), None, None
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
    elif page.bitspersample in (2, 4):
        values = values * np.uint8(255 // (2**page.bitspersample - 1))
    return Decoded(
        values[..., 0] if values.shape[2] == 1 else values,
        alpha,
        palette,
        orientation,
        is_picture=values.shape[2] == colours,
        alpha_is_band=alpha is not None and not is_transparency(alpha),
    )


def _tagged(page: Any, georeferenced: bool) -> dict[str, Any]:
    """The fields of Decoded that come from the tags alone."""
    georeferenced |= any(tag in page.tags for tag in _GEO_TAGS)
    orientation, text = int(page.tags.valueof(_ORIENTATION, 1)), page.tags.valueof(_GDAL_NO_DATA)
    return dict(
        # GDAL ignores this tag, so a grid refers to the pixels as they are stored.
        orientation=orientation if orientation in range(1, 9) and not georeferenced else 1,
        lossy=page.compression in _LOSSY,
        inverted=page.photometric == PHOTOMETRIC.MINISWHITE,
        band_names=_band_names(page),
        georeferenced=georeferenced,
        no_data=float(text.replace(",", ".")) if text else None,
    )


def decode_tiff(path: Path, georeferenced: bool, convert: Callable[[Path, bool], Decoded]) -> Decoded:
    """`georeferenced` says whether a file beside it locates it. `convert` decodes what tifffile cannot."""
    with _opened(path) as tiff:
        page = tiff.pages.first
        check_size(path, page.imagelength * page.imagewidth, page.samplesperpixel, _count_pages(tiff))
        if page.dtype is None or page.dtype.kind not in "buif":
            raise DataError(f"{path} holds complex or unusual numbers. Save it as integers or floats.")
        tags = _tagged(page, georeferenced)
        if tags["no_data"] is not None and page.dtype.kind == "f":
            # This fills the tiles that a sparse file leaves out.
            page.nodata = np.nan
        if not _needs_conversion(page):
            decoded = _pixels(page, _stored_values(tiff, page), tags["orientation"])
        elif page.bitspersample > 8:
            raise DataError(f"{path} has more than 8 bits a value, and is not grey or RGB. Save it as that.")
        else:
            decoded = convert(path, tags["georeferenced"])
            # Pillow gives what is shown, and a mask needs what is stored.
            decoded = dataclasses.replace(decoded, values=~decoded.values) if tags["inverted"] else decoded
        masks = [other for other in tiff.pages[1:] if other.is_mask and not other.is_reduced]
        valid = upright(_stored_values(tiff, masks[0])[..., 0] != 0, tags["orientation"]) if masks else None
        return dataclasses.replace(decoded, valid=valid, **tags)


def describe_tiff(path: Path, georeferenced: bool) -> tuple[Decoded, tuple[int, int]] | None:
    """A Decoded with no pixels, and the height and width. None unless GDAL reads the values as we do."""
    with _opened(path) as tiff:
        page = tiff.pages.first
        tags = _tagged(page, georeferenced)
        unusual = page.dtype is None or page.dtype.kind not in "uif" or page.bitspersample < 8
        if unusual or _needs_conversion(page) or tags["orientation"] != 1 or _count_pages(tiff) > 1:
            return None
        _check_whole(tiff, page)
        empty = _pixels(page, np.empty((0, 0, page.samplesperpixel), page.dtype), 1)
        return dataclasses.replace(empty, **tags), (page.imagelength, page.imagewidth)


def has_every_tile(path: Path) -> bool:
    """Whether the header can be read, and every tile that it lists lies in the file."""
    try:
        with _opened(path) as tiff:
            _check_whole(tiff, tiff.pages.first)
            return all(tiff.pages.first.databytecounts)
    except (ValueError, LookupError, struct.error):
        return False


def has_geo_tags(path: Path) -> bool:
    """Read only the header."""
    with _opened(path) as tiff:
        return any(tag in tiff.pages.first.tags for tag in _GEO_TAGS)


def tiff_size(path: Path, georeferenced: bool) -> tuple[int, int]:
    with _opened(path) as tiff:
        page = tiff.pages.first
        size = page.imagelength, page.imagewidth
        return size[::-1] if _tagged(page, georeferenced)["orientation"] > 4 else size
