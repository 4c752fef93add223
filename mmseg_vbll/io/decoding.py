"""Decode an image file to its stored values, with any EXIF rotation applied.

GDAL reads whatever a file or its sidecars state about its place, its bands and its missing pixels, and decodes
such a TIFF. Other TIFFs go to tifffile. The rest goes to Pillow, which reports a truncated file where OpenCV fills
in grey. OpenCV takes PNG and PPM in colour of more than 8 bits, which Pillow would cut to its high byte.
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
from tifffile import TiffFile

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.band_tags import Band
from mmseg_vbll.io.decoded import MAX_PIXELS, Decoded, check_size, upright
from mmseg_vbll.io.geotiff import open_raster, shared_mask, sidecars_of, stated_in
from mmseg_vbll.io.tiff import Tiff, is_tiff

# What the libraries raise for a damaged file. imagecodecs' errors are RuntimeErrors.
_DAMAGE = (OSError, SyntaxError, ValueError, LookupError, EOFError, RuntimeError, TypeError, ArithmeticError)
_LIMIT_LOCK = threading.Lock()
# Pillow's size limit, as each running decoder found it. The first is the application's.
_found_limits: list[int | None] = []

# These remark on tags that we do not use. Damage that matters raises an error.
for _library in ("PIL", "tifffile"):
    logging.getLogger(_library).addHandler(logging.NullHandler())
logging.getLogger("tifffile").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.TiffImagePlugin")


@contextmanager
def _raised_size_limit() -> Iterator[None]:
    """Pillow's limit is a global, so it is raised only while some thread is decoding."""
    with _LIMIT_LOCK:
        _found_limits.append(Image.MAX_IMAGE_PIXELS)
        Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    try:
        yield
    finally:
        with _LIMIT_LOCK:
            Image.MAX_IMAGE_PIXELS = _found_limits.pop()


def _deep_colour(path: Path, orientation: int) -> tuple[np.ndarray, np.ndarray | None]:
    values = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None or values.ndim != 3:
        raise ValueError("it is cut short or damaged")
    values = upright(values, orientation)
    return values[..., 2::-1], values[..., 3] if values.shape[2] == 4 else None


def _decode_with_pillow(path: Path, georeferenced: bool) -> Decoded:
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
            return Decoded(*_deep_colour(path, orientation), None, orientation)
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
    return Decoded(values, alpha, palette, orientation, lossy)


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
    except (*_DAMAGE, struct.error, cv2.error, RasterioError) as error:
        # rasterio's own message only points to GDAL's.
        cause: object = (error.__cause__ or error) if isinstance(error, RasterioError) else error
        if isinstance(error, Image.UnidentifiedImageError):
            cause = "its format is unknown, or it is empty"
        raise DataError(f"{path} cannot be read as an image ({cause}). Replace it or remove it.") from error


@dataclass(frozen=True)
class Header:
    """An open file.

    Attributes:
        tiff: its layout, if it is a TIFF.
        dataset: the file in rasterio, if it or a sidecar has anything for GDAL to read.
        stated: the fields of Decoded that come from there.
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
            yield Header(tiff, dataset, stated_in(dataset))
        else:
            yield Header(tiff, None, dict(georeferenced=False, bands=(Band(),)))


def decode(path: str | Path) -> Decoded:
    """Raises DataError for a file that is damaged, too large, or more than one picture."""
    with open_header(Path(path)) as header:

        def with_pillow() -> Decoded:
            file = _decode_with_pillow(Path(path), header.stated["georeferenced"])
            # Pillow stretches these to bytes.
            if (bits := header.stated["bands"][0].bits) in (2, 4) and file.palette is None:
                return replace(file, values=file.values >> (8 - bits))
            return file

        file = (
            header.tiff.decode(header.orientation, header.dataset, with_pillow) if header.tiff else with_pillow()
        )
        valid = None if header.dataset is None else shared_mask(header.dataset)
        return replace(file, valid=None if valid is None else upright(valid, file.orientation), **header.stated)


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
            turned = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return image.size if turned and not header.stated["georeferenced"] else image.size[::-1]
