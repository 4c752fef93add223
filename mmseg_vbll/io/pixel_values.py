"""Sample and scale an image's values: their range, 8-bit RGB from any bit depth, and a fill for missing pixels."""

from collections.abc import Sequence

import numpy as np

from mmseg_vbll.errors import DataError

ValueRange = Sequence[float] | None

_FIX = "Give the values that are black and white: `value_range` of LoadScaledImage, or the flag --value-range."
_SAMPLE_PIXELS = 2**16


def float_type(values: np.ndarray) -> type:
    """The type in which to scale these values."""
    return np.float32 if values.itemsize <= 4 else np.float64


def is_deep(values: np.ndarray) -> bool:
    """Whether the values are other than unsigned bytes or bits."""
    return values.dtype not in (np.uint8, bool)


def sample_step(pixels: int) -> int:
    """How far apart the sampled rows and columns are, in an image where this many pixels hold data."""
    return max(int((pixels / _SAMPLE_PIXELS) ** 0.5), 1)


def every_nth(values: np.ndarray, valid: np.ndarray | None, step: int) -> np.ndarray:
    """P×C values, of the pixels in every `step`-th row and column that hold data."""
    sample = np.atleast_3d(values)[::step, ::step]
    return sample.reshape(-1, sample.shape[2]) if valid is None else sample[valid[::step, ::step]]


def sample_of(values: np.ndarray, valid: np.ndarray | None) -> np.ndarray:
    """P×C floats, of evenly spaced pixels that hold data."""
    pixels = values.shape[0] * values.shape[1] if valid is None else int(np.count_nonzero(valid))
    return every_nth(values, valid, sample_step(pixels)).astype(float)


def usual_range(sample: np.ndarray, axis: int | None = None) -> np.ndarray:
    """The 0.1% and 99.9% quantiles. Both are rounded inwards, so one hot pixel never counts."""
    low = np.quantile(sample, 0.001, axis, method="higher")
    return np.array([low, np.quantile(sample, 0.999, axis, method="lower")])


def detail_range(sample: np.ndarray) -> tuple[float, float] | None:
    """The `usual_range` of P×C values in row order, or None if they show only noise, as a dark frame does."""
    # Noise spans about 6 times the usual step between neighbours.
    if len(np.unique(sample)) < 32:
        return None
    spans, steps = np.diff(usual_range(sample, 0), axis=0), np.median(np.abs(np.diff(sample, axis=0)), axis=0)
    return tuple(usual_range(sample).tolist()) if (spans > 9 * steps).any() else None


def check_range(values: np.ndarray, valid: np.ndarray | None, value_range: ValueRange, source: object) -> None:
    """Refuse values that would come out nearly black or nearly white."""
    sample, known = sample_of(values, valid), values if valid is None else values[valid]
    if not sample.size:
        return
    least, most, is_float = float(known.min()), float(known.max()), values.dtype.kind == "f"
    dark, bright = usual_range(sample)
    holds = f"{source} holds {values.dtype} values from {least:g} to {most:g}"
    if value_range is None:
        # Data of 10, 12 or 14 bits, with or without a hot pixel.
        if is_float or least < 0 or bright < 2**14 or most >= 2**16:
            usual = f" (99.9% of them up to {bright:g})" if bright < most / 2 else ""
            raise DataError(f"{holds}{usual}, and nothing says how to scale them. {_FIX}")
        return
    low, high = value_range
    is_fractions = is_float and 0 < most <= 1 and high >= 255
    # A dim exposure also stays under 256, but its values lie close together.
    in_bytes = dark >= 0 and bright <= 255 and bright - dark >= 128 and high >= 4000
    if is_fractions or in_bytes or 2 * np.count_nonzero(known > high) > known.size or most < low:
        raise DataError(f"{holds}, which does not suit the range {low:g} to {high:g}. {_FIX}")


def as_bytes(values: np.ndarray, value_range: ValueRange) -> np.ndarray:
    """H×W, H×W×1 or H×W×3 values as H×W×3 bytes, unchecked. Bytes are never scaled."""
    if is_deep(values):
        low, high = value_range or (0, 2**16 - 1)
        # A no-data value may be the largest that a float can hold.
        with np.errstate(over="ignore", invalid="ignore"):
            scaled = np.subtract(values, low, dtype=float_type(values))
            scaled *= 255 / (high - low)
            values = scaled.clip(0, 255, out=scaled).round(out=scaled).astype(np.uint8)
    elif values.dtype == bool:
        values = values * np.uint8(255)
    return values if values.shape[2:] == (3,) else np.atleast_3d(values).repeat(3, axis=2)


def mean_pixel(sample: np.ndarray) -> np.ndarray:
    """The mean of P×C values in their own number type, or zeros if there are none."""
    return (sample.sum(0, dtype=float) / max(len(sample), 1)).astype(sample.dtype)


def with_mean_where_missing(values: np.ndarray, valid: np.ndarray | None) -> np.ndarray:
    """Fill with the image's mean. With the dataset's, a scene of dark water would have a false shore."""
    if valid is None:
        return values
    return np.where(valid[..., None], values, mean_pixel(sample_of(values, valid).astype(values.dtype)))
