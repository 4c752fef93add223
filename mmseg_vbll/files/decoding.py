"""Decode an image file to its stored values, with any EXIF rotation applied.

Pillow comes first, because it reports a truncated file where OpenCV fills in grey. OpenCV takes colour of more
than 8 bits, which Pillow would cut to its high byte.
"""

import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin

from mmseg_vbll.errors import DataError

#: Larger files are refused from their headers.
MAX_PIXELS = 250_000_000

_Tag = ExifTags.Base
_TIFF_JPEG = (6, 7)
_LIMIT_LOCK = threading.Lock()
# Pillow's size limit, as each running decoder found it. The first is the application's.
_found_limits: list[int | None] = []


@dataclass(frozen=True)
class Decoded:
    """A file's content.

    Attributes:
        values: H×W, or H×W×3 RGB, in the file's own number type.
        alpha: H×W, if the file has that channel.
        palette: the N×3 colours, if `values` are indices.
        orientation: the EXIF orientation that was undone. 1 is upright.
        lossy: whether its compression changes values.
    """

    values: np.ndarray
    alpha: np.ndarray | None
    palette: np.ndarray | None
    orientation: int
    lossy: bool


def upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """Turn an array that is stored with that EXIF orientation."""
    values = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
    return values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _check_size(path: Path, size: tuple[int, int] | None, pages: int = 1) -> None:
    if size is None or size[0] * size[1] > MAX_PIXELS:
        raise DataError(f"{path} has more than {MAX_PIXELS // 10**6} megapixels. Cut it into tiles, or shrink it.")
    if pages > 1:
        raise DataError(f"{path} has {pages} pages or frames. Save each as a file of its own.")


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


def _tiff_tags(path: Path) -> dict[int, Any]:
    """The first page's tags, or none for another format. Pillow opens no float colour, but reads its tags."""
    with path.open("rb") as file:
        header = file.read(16)
        if header[:4] not in TiffImagePlugin.PREFIXES:
            return {}
        directory = TiffImagePlugin.ImageFileDirectory_v2(header if 43 in header[2:4] else header[:8])
        pages: dict[int, dict[int, Any]] = {}
        while directory.next and directory.next not in pages:
            offset = file.seek(directory.next)
            directory.load(file)
            pages[offset] = dict(directory)
    first, *others = pages.values()
    # Thumbnails and the levels of a pyramid are not pages.
    count = 1 + sum(not page.get(_Tag.NewSubfileType, 0) & 1 for page in others)
    _check_size(path, (first[_Tag.ImageWidth], first[_Tag.ImageLength]), count)
    channels, alphas = first.get(_Tag.SamplesPerPixel, 1), first.get(_Tag.ExtraSamples, ())
    colours = {0: 1, 1: 1, 3: 1, 5: 4}.get(first.get(_Tag.PhotometricInterpretation, 1), 3)
    if channels > colours + (alphas in ((1,), (2,))):
        raise DataError(f"{path} has {channels} bands, and not all are colours. Save those to use as grey or RGB.")
    return first


def _deep_colour(path: Path, tags: dict[int, Any]) -> tuple[np.ndarray, np.ndarray | None]:
    if tags and (tags.get(_Tag.PlanarConfiguration) == 2 or tags.get(_Tag.PhotometricInterpretation) != 2):
        raise DataError(f"{path} has more than 8 bits a value, and is not interleaved RGB. Save it as that.")
    values = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None or values.ndim != 3:
        raise ValueError("it is cut short or damaged")
    return values[..., 2::-1], values[..., 3] if values.shape[2] == 4 else None


def _decode(path: Path) -> Decoded:
    tags = _tiff_tags(path)
    bits = max(tags.get(_Tag.BitsPerSample, (8,)))
    if bits > 8 and tags.get(_Tag.SamplesPerPixel, 1) > 1:
        # OpenCV turns a TIFF upright itself.
        return Decoded(*_deep_colour(path, tags), None, tags.get(_Tag.Orientation, 1), False)
    # Given a file name, Pillow would memory-map an uncompressed TIFF, which scrambles a rotated one.
    with _raised_size_limit(), path.open("rb") as file, Image.open(file) as image:
        # A phone's JPEG may carry a preview or a depth map as a second frame.
        _check_size(path, image.size, 1 if image.format in ("TIFF", "MPO") else getattr(image, "n_frames", 1))
        deep = image.format == "PNG" and image.mode.startswith("RGB") and ";16" in str(image.tile[0][3])
        # Pillow stretches a PPM whose top value is unusual, which would change labels and cut colour to 8 bits.
        tile: Any = image.tile[0] if image.format == "PPM" and image.mode != "1" else ("raw",)
        top = 255 if tile[0] == "raw" else tile[3][-1]
        deep |= image.mode == "RGB" and top > 255
        lossy = image.format in ("JPEG", "MPO") or tags.get(_Tag.Compression) in _TIFF_JPEG
        lossy |= image.format == "WEBP" and b"VP8L" not in path.read_bytes()
        orientation = tags.get(_Tag.Orientation) or image.getexif().get(_Tag.Orientation, 1)
        orientation = orientation if orientation in range(1, 9) else 1
        image.load()
        if deep:
            values, alpha = _deep_colour(path, {})
            alpha = None if alpha is None else upright(alpha, orientation)
            return Decoded(upright(values, orientation), alpha, None, orientation, False)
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


def decode(path: str | Path) -> Decoded:
    """Raises DataError for a file that is damaged, too large, or more than one picture."""
    path = Path(path)
    try:
        return _decode(path)
    except DataError:
        raise
    except Image.DecompressionBombError:
        _check_size(path, None)
        raise
    except (OSError, SyntaxError, ValueError, KeyError, EOFError, struct.error, cv2.error) as error:
        cause = (
            "its format is unknown, or it is empty" if isinstance(error, Image.UnidentifiedImageError) else error
        )
        raise DataError(f"{path} cannot be read as an image ({cause}). Replace it or remove it.") from error
