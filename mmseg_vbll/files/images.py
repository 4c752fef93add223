"""Convert images of any bit depth to 8-bit RGB."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.files.decoding import Decoded, decode

ValueRange = Sequence[float] | None

_FIX = "Give the values that are black and white: `value_range` of LoadScaledImage, or the flag --value-range."


def check_value_range(value_range: ValueRange) -> None:
    if value_range is not None and not (
        len(value_range) == 2 and -np.inf < value_range[0] < value_range[1] < np.inf
    ):
        raise ConfigError(f"value_range={value_range} is not a range. Give the low value, and then a higher one.")


def is_deep(values: np.ndarray) -> bool:
    """Whether the values have more than 8 bits."""
    return values.dtype not in (np.uint8, bool)


def _scaled(values: np.ndarray, value_range: ValueRange, source: object) -> np.ndarray:
    least, most = float(values.min()), float(values.max())
    if not np.isfinite([least, most]).all():
        raise DataError(f"{source} holds NaN or infinite values. Replace them with numbers.")
    found = f"{source} has more than 8 bits a value, from {least:g} to {most:g}"
    if value_range is None:
        # Data of 10, 12 or 14 bits would come out nearly black.
        if values.dtype.kind == "f" or least < 0 or not 2**14 <= most < 2**16:
            raise DataError(f"{found}, and nothing says how to scale them. {_FIX}")
        value_range = 0, 2**16 - 1
    low, high = value_range
    shares = values.dtype.kind == "f" and 0 < most <= 1 and high >= 255
    if shares or 2 * np.count_nonzero(values > high) > values.size or most < low:
        raise DataError(f"{found}, which does not suit the range {low:g} to {high:g}. {_FIX}")
    scaled = np.subtract(values, low, dtype=np.float32)
    scaled *= 255 / (high - low)
    return scaled.clip(0, 255, out=scaled).round(out=scaled).astype(np.uint8)


def to_rgb(values: np.ndarray, value_range: ValueRange, source: object) -> np.ndarray:
    """H×W or H×W×3 values as H×W×3 bytes. Only those of more than 8 bits are scaled."""
    if is_deep(values):
        values = _scaled(values, value_range, source)
    elif values.dtype == bool:
        values = values * np.uint8(255)
    return values if values.ndim == 3 else values[..., None].repeat(3, axis=2)


def picture_of(file: Decoded, value_range: ValueRange, source: object) -> np.ndarray:
    return to_rgb(file.values, value_range, source) if file.palette is None else file.palette[file.values]


def read_image(path: str | Path, value_range: ValueRange = None) -> np.ndarray:
    """Upright H×W×3 RGB bytes. Transparency is dropped."""
    return picture_of(decode(path), value_range, path)
