"""Decode an image file to its stored values, with any EXIF rotation applied.

GDAL reads whatever a file or its sidecars state about its place, its bands and its missing pixels, and decodes
such a TIFF. Other TIFFs go to tifffile, which has more codecs. The rest goes to Pillow, which reports a truncated
file where OpenCV fills in grey. OpenCV takes PNG and PPM in colour of more than 8 bits, which Pillow would cut to
its high byte.
"""

import logging
import math
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps
from rasterio.errors import RasterioError
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TiffFile

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.band_tags import Band
from mmseg_vbll.io.decoded_image import MAX_PIXELS, DecodedImage, check_size, is_transparency, upright
from mmseg_vbll.io.geotiff import gdal_mask, open_raster, raster_tags, sidecars_of

# Tie points, a transformation, a CRS, GDAL's metadata and no-data, and rational polynomial coefficients.
_GDAL_TAGS = (33922, 34264, 34735, 42112, 42113, 50844)
_GDAL_CODECS = ("NONE", "LZW", "ADOBE_DEFLATE", "DEFLATE", "PACKBITS", "ZSTD", "LZMA", "LERC", "WEBP")
_GREY = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK)
_FAX = (COMPRESSION.CCITTRLE, COMPRESSION.CCITTFAX3, COMPRESSION.CCITTFAX4)
_LOSSY = (COMPRESSION.OJPEG, COMPRESSION.JPEG, COMPRESSION.JPEG_LOSSY)
# What the libraries raise for a damaged file. imagecodecs' errors are RuntimeErrors.
_DECODE_ERRORS = (
    OSError,
    SyntaxError,
    ValueError,
    LookupError,
    EOFError,
    RuntimeError,
    TypeError,
    ArithmeticError,
)
_LIMIT_LOCK = threading.Lock()
# Pillow's size limit, as each running decoder met it. The first is the application's.
_saved_limits: list[int | None] = []

# These remark on tags that we do not use. Damage that matters raises an error.
for _library in ("PIL", "tifffile"):
    logging.getLogger(_library).addHandler(logging.NullHandler())
logging.getLogger("tifffile").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.TiffImagePlugin")


@contextmanager
def _raised_size_limit() -> Iterator[None]:
    """Pillow's limit is a global, so it is raised only while some thread is decoding."""
    with _LIMIT_LOCK:
        _saved_limits.append(Image.MAX_IMAGE_PIXELS)
        Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    try:
        yield
    finally:
        with _LIMIT_LOCK:
            Image.MAX_IMAGE_PIXELS = _saved_limits.pop()


def _decode_deep_colour(path: Path, orientation: int) -> DecodedImage:
    values = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None or values.ndim != 3:
        raise ValueError("it is cut short or damaged")
    values = upright(values, orientation)
    return DecodedImage(
        values[..., 2::-1], values[..., 3] if values.shape[2] == 4 else None, orientation=orientation
    )


def _decode_with_pillow(path: Path, georeferenced: bool) -> DecodedImage:
    # Given a file name, Pillow would memory-map an uncompressed TIFF, which scrambles a rotated one.
    with _raised_size_limit(), path.open("rb") as file, Image.open(file) as image:
        # A phone's JPEG may carry a preview or a depth map as a second frame.
        frames = 1 if image.format in ("TIFF", "MPO") else getattr(image, "n_frames", 1)
        check_size(path, math.prod(image.size), pages=frames)
        deep = image.format == "PNG" and image.mode.startswith("RGB") and ";16" in str(image.tile[0][3])
        # Pillow stretches a PPM whose top value is unusual, which would change labels and cut colour to 8 bits.
        tile: Any = image.tile[0] if image.format == "PPM" and image.mode != "1" else ("raw",)
        top = 255 if tile[0] == "raw" else tile[3][-1]
        lossy = image.format in ("JPEG", "MPO") or (image.format == "WEBP" and b"VP8L" not in path.read_bytes())
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        orientation = orientation if orientation in range(1, 9) and not georeferenced else 1
        image.load()
        if deep or (image.mode == "RGB" and top > 255):
            return _decode_deep_colour(path, orientation)
        if orientation != 1:
            ImageOps.exif_transpose(image, in_place=True)
        alpha = np.asarray(image.getchannel("A")) if image.mode in ("RGBA", "LA") else None
        palette = np.array(image.getpalette(), np.uint8).reshape(-1, 3) if image.mode == "P" else None
        plain = image.mode == "RGB" or len(image.getbands()) == 1
        values = np.asarray(image if plain else image.convert("L" if image.mode == "LA" else "RGB"))
    if top != 255:
        values = np.rint(values * (top / (255 if top < 255 else 65535))).astype(np.uint16)
    if palette is not None:
        palette = np.pad(palette, ((0, 256 - len(palette)), (0, 0)))
    return DecodedImage(values, alpha, palette, orientation, lossy)


@contextmanager
def wrap_decode_errors(path: Path) -> Iterator[None]:
    """Turn what the libraries raise for a damaged file into a DataError that names it."""
    try:
        yield
    except DataError:
        raise
    except Image.DecompressionBombError:
        check_size(path, math.inf)
        raise
    except (*_DECODE_ERRORS, struct.error, cv2.error, RasterioError) as error:
        # rasterio's own message only points to GDAL's.
        cause: object = (error.__cause__ or error) if isinstance(error, RasterioError) else error
        if isinstance(error, Image.UnidentifiedImageError):
            cause = "its format is unknown, or it is empty"
        raise DataError(f"{path} cannot be read as an image ({cause}). Replace it or remove it.") from error


def is_tiff(path: Path) -> bool:
    """Whether it starts as a TIFF or a BigTIFF does, in either byte order."""
    with path.open("rb") as file:
        return file.read(4) in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


class Tiff:
    """The layout of the first page of an open TiffFile. Raises ValueError if the file is cut short.

    Attributes:
        size: the height and width, as stored.
        orientation: its orientation tag.
        pages: how many pictures it has. Thumbnails, the levels of a pyramid and masks do not count.
        is_for_gdal: whether it has any of GDAL's tags, a mask, or an unusual number of bits.
    """

    def __init__(self, path: Path, tiff: Any) -> None:
        page, *others = tiff.pages
        ends = (start + length for start, length in zip(page.dataoffsets, page.databytecounts, strict=True))
        if max(ends) > tiff.filehandle.size:
            raise ValueError("it is cut short")
        if page.dtype is None or page.dtype.kind not in "buif":
            raise DataError(f"{path} holds complex or unusual numbers. Save it as integers or floats.")
        self.page, self.size = page, (page.imagelength, page.imagewidth)
        self.lossy, self.inverted = page.compression in _LOSSY, page.photometric == PHOTOMETRIC.MINISWHITE
        self.orientation = int(page.tags.valueof(ExifTags.Base.Orientation.value, 1))
        self.pages = max(1 + sum(not (other.is_reduced or other.is_mask) for other in others), page.imagedepth)
        # These formats may store a whole stack behind one page.
        if tiff.is_imagej or tiff.is_shaped or tiff.is_stk:
            stack = math.prod(tiff.series[0].shape) // page.size
            self.pages = max(self.pages, stack, (tiff.imagej_metadata or {}).get("images", 1))
        packed = page.dtype.kind == "u" and page.bitspersample != 8 * page.dtype.itemsize
        self.is_for_gdal = packed or any(tag in page.tags for tag in _GDAL_TAGS) or any(o.is_mask for o in others)

    @property
    def needs_pillow(self) -> bool:
        """Whether it is a fax or a rare JPEG, or has colours that tifffile leaves as they are, such as CMYK."""
        page = self.page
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
        page = self.page
        jpeg = page.compression == COMPRESSION.JPEG and page.bitspersample == 8
        known = jpeg or getattr(page.compression, "name", "") in _GDAL_CODECS
        return known and page.bitspersample > 1 and not self.needs_pillow

    def without_pixels(self) -> DecodedImage:
        """What `decode` gives, with no pixels."""
        return self.interpret(np.empty((0, 0, self.page.samplesperpixel), self.page.dtype))

    def interpret(self, values: np.ndarray) -> DecodedImage:
        """Tell colours, alpha and palette indices apart, in H×W×C stored values."""
        page, alpha, palette = self.page, None, None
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
        return DecodedImage(
            values[..., 0] if values.shape[2] == 1 else values,
            alpha,
            palette,
            lossy=self.lossy,
            inverted=self.inverted,
            is_picture=values.shape[2] == colours,
            alpha_is_band=alpha is not None and not is_transparency(alpha),
        )

    def read_values(self, dataset: Any) -> np.ndarray:
        """H×W×C stored values, unless it `needs_pillow`. `dataset` is the same file in rasterio, or None."""
        # GDAL's JPEG decoder gives other colours along edges, by a few levels.
        if dataset is not None and self.gdal_decodes and not self.lossy:
            return dataset.read().transpose(1, 2, 0)
        # The axes are planes, depth, rows, columns and interleaved samples.
        values = self.page.asarray(maxworkers=1).reshape(self.page.shaped)[:, 0]
        return values[0] if len(values) == 1 else values[..., 0].transpose(1, 2, 0)


@dataclass(frozen=True)
class Header:
    """What an open image file states, apart from its pixels.

    Attributes:
        tiff: its layout, if it is a TIFF.
        dataset: the file in rasterio, if it or a sidecar has anything for GDAL to read.
        stated: the fields of DecodedImage that GDAL gives: `georeferenced`, `bands` and `band_no_data`.
    """

    tiff: Tiff | None
    dataset: Any
    stated: dict[str, Any]

    @property
    def orientation(self) -> int:
        """A TIFF's. GDAL ignores the tag, so a grid refers to the pixels as they are stored."""
        tag = self.tiff.orientation if self.tiff and not self.stated["georeferenced"] else 1
        return tag if tag in range(1, 9) else 1


@contextmanager
def open_header(path: Path) -> Iterator[Header]:
    """This decodes no pixels. Damage that is met while the file is open raises DataError."""
    with wrap_decode_errors(path), ExitStack() as stack:
        tiff = Tiff(path, stack.enter_context(TiffFile(path))) if is_tiff(path) else None
        if (tiff and tiff.is_for_gdal) or sidecars_of(path):
            dataset = stack.enter_context(open_raster(path))
            yield Header(tiff, dataset, raster_tags(dataset))
        else:
            yield Header(tiff, None, dict(georeferenced=False, bands=(Band(),)))


def _decode_picture(path: Path, header: Header) -> DecodedImage:
    image = _decode_with_pillow(path, header.stated["georeferenced"])
    # Pillow stretches values of 2 and 4 bits to bytes.
    if (bits := header.stated["bands"][0].bits) in (2, 4) and image.palette is None:
        return replace(image, values=image.values >> (8 - bits))
    return image


def _decode_tiff(path: Path, header: Header, tiff: Tiff) -> DecodedImage:
    check_size(path, math.prod(tiff.size), tiff.page.samplesperpixel, tiff.pages)
    if not tiff.needs_pillow:
        values = upright(tiff.read_values(header.dataset), header.orientation)
        return replace(tiff.interpret(values), orientation=header.orientation)
    if tiff.page.bitspersample > 8:
        raise DataError(f"{path} has more than 8 bits a value, and is not grey or RGB. Save it as that.")
    image = _decode_picture(path, header)
    # Pillow gives what is shown, and a mask needs what is stored.
    values = ~image.values if tiff.inverted else image.values
    return replace(image, values=values, inverted=tiff.inverted, lossy=tiff.lossy)


def decode(path: str | Path) -> DecodedImage:
    """Raises DataError for a file that is damaged, too large, or more than one picture."""
    path = Path(path)
    with open_header(path) as header:
        image = _decode_tiff(path, header, header.tiff) if header.tiff else _decode_picture(path, header)
        valid = None if header.dataset is None else gdal_mask(header.dataset)
        return replace(image, valid=None if valid is None else upright(valid, image.orientation), **header.stated)


def is_georeferenced(path: Path) -> bool:
    """As `decode` would find, from the header alone. False for a file that cannot be read."""
    with suppress(DataError), open_header(path) as header:
        return bool(header.stated["georeferenced"])
    return False


def upright_size(path: Path) -> tuple[int, int]:
    """The height and width that `decode` would give, from the header alone."""
    with open_header(path) as header:
        if header.tiff:
            return header.tiff.size[::-1] if header.orientation > 4 else header.tiff.size
        with _raised_size_limit(), Image.open(path) as image:
            # For a PNG, `image.getexif()` would decode the pixels.
            swaps_axes = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return image.size if swaps_axes and not header.stated["georeferenced"] else image.size[::-1]
