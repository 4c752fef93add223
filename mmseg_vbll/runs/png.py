"""Encode an RGB picture as a PNG with libdeflate. The PNG libraries use zlib, and take twice as long or more."""

import struct
import zlib

import imagecodecs
import numpy as np


def _chunk(kind: bytes, content: bytes) -> bytes:
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def encode_png(picture: np.ndarray) -> bytes:
    """Takes H×W×3 bytes."""
    height, width, _ = picture.shape
    # Each row starts with its filter's number. With none, a colour map's few colours compress best.
    rows = np.pad(picture.reshape(height, 3 * width), ((0, 0), (1, 0)))
    header = _chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    pixels = _chunk(b"IDAT", bytes(imagecodecs.deflate_encode(rows.tobytes(), level=1)))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + _chunk(b"IEND", b"")
