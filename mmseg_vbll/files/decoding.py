"""Decode an image file to its stored values, with any EXIF rotation applied.

TIFF goes to tifffile. The rest goes to Pillow, which reports a truncated file where OpenCV fills in grey. OpenCV
takes PNG and PPM in colour of more than 8 bits, which Pillow would cut to its high byte.
"""

import dataclasses
import math
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps

from mmseg_vbll.errors import DataError
from mmseg_vbll.files import sidecars
from mmseg_vbll.files.decoded import MAX_PIXELS, Decoded, check_size, upright
from mmseg_vbll.files.tiff import SIGNATURES, decode_tiff, has_geo_tags, tiff_size

# What the libraries raise for a damaged file. imagecodecs' errors are RuntimeErrors.
_DAMAGE = (OSError, SyntaxError, ValueError, LookupError, EOFError, RuntimeError, TypeError, ArithmeticError)
_LIMIT_LOCK = threading.Lock()
# Pillow's size limit, as each running decoder found it. The first is the application's.
_found_limits: list[int | None] = []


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
            return Decoded(*_deep_colour(path, orientation), None, orientation, georeferenced=georeferenced)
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
    return Decoded(values, alpha, palette, orientation, lossy, georeferenced=georeferenced)


def is_tiff(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in SIGNATURES


def _decode(path: Path) -> Decoded:
    located = sidecars.has_location(path)
    file = decode_tiff(path, located, _decode_with_pillow) if is_tiff(path) else _decode_with_pillow(path, located)
    if (no_data := sidecars.no_data_value(path)) is not None:
        file = dataclasses.replace(file, no_data=no_data)
    if mask := sidecars.mask_file(path):
        valid = decode(mask).values != 0
        if valid.shape != file.values.shape[:2]:
            raise DataError(f"{mask} is not one band of its image's size. Replace it or remove it.")
        file = dataclasses.replace(file, valid=valid)
    return file


@contextmanager
def naming_damage(path: Path) -> Iterator[None]:
    """Turn what the libraries raise for a damaged file into a DataError that names it."""
    try:
        yield
    except DataError:
        raise
    except Image.DecompressionBombError:
        check_size(path, math.inf)
        raise
    except (*_DAMAGE, struct.error, cv2.error) as error:
        cause = (
            "its format is unknown, or it is empty" if isinstance(error, Image.UnidentifiedImageError) else error
        )
        raise DataError(f"{path} cannot be read as an image ({cause}). Replace it or remove it.") from error


def decode(path: str | Path) -> Decoded:
    """Raises DataError for a file that is damaged, too large, or more than one picture."""
    with naming_damage(Path(path)):
        return _decode(Path(path))


def is_georeferenced(path: Path) -> bool:
    """As `decode` would find, from the header alone. False for a file that cannot be read."""
    try:
        return sidecars.has_location(path) or (is_tiff(path) and has_geo_tags(path))
    except (*_DAMAGE, struct.error):
        return False


def upright_size(path: Path) -> tuple[int, int]:
    """The height and width that `decode` would give, from the header alone."""
    with naming_damage(path):
        if is_tiff(path):
            return tiff_size(path, sidecars.has_location(path))
        with _raised_size_limit(), Image.open(path) as image:
            # For a PNG, `image.getexif()` would decode the pixels.
            turned = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return image.size if turned and not sidecars.has_location(path) else image.size[::-1]
