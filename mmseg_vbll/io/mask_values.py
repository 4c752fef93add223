"""Parse, format and count the values that masks hold: numbers and RGB colours."""

from contextlib import suppress
from typing import Any

import numpy as np

#: A number, a colour or REST. A grey is always its number, so that (7, 7, 7) and 7 are one value.
Value = int | tuple[int, ...] | str
#: In place of a value: every one that is not listed.
REST = "rest"


def as_value(given: Any) -> Value:
    """Normalise a number, or any sequence of red, green and blue."""
    if np.ndim(given) == 0:
        return given if given == REST else int(given)
    colour = tuple(map(int, given))
    return colour[0] if len(set(colour)) == 1 else colour


def parse_value(text: str) -> Value | None:
    """Parse a number, R,G,B or #RRGGBB. A grey stays a colour, so that it is not taken for a palette index."""
    text = text.strip().strip("()[]")
    with suppress(ValueError):
        if text.startswith("#") and len(text) == 7:
            return tuple(bytes.fromhex(text[1:]))
        numbers = [float(part) for part in text.split(",")]
        if len(numbers) in (1, 3) and all(map(float.is_integer, numbers)):
            return tuple(map(int, numbers)) if len(numbers) == 3 else int(numbers[0])
    return REST if text == REST else None


def format_value(value: Value) -> str:
    """Format a value as `7` or `128,64,0`."""
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


def as_rgb(value: Any) -> list[int]:
    return list(value) if isinstance(value, tuple) else [value] * 3


def count_values(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique` with counts, but faster for masks: only the first value of each run is sorted."""
    flat = codes.ravel()
    starts_run = np.ones(flat.size, bool)
    starts_run[1:] = flat[1:] != flat[:-1]
    starts = np.flatnonzero(starts_run)
    present, indices = np.unique(flat[starts], return_inverse=True)
    return present, np.bincount(indices, np.diff(starts, append=flat.size)).astype(np.int64)
