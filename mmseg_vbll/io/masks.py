"""The values that masks hold: numbers and colours."""

from typing import Any

import numpy as np

#: A number, or a colour. A grey is always its number, so that (7, 7, 7) and 7 are one value.
Value = int | tuple[int, ...] | str
#: In place of a value: every one that is not listed.
REST = "rest"

ORIENTATIONS = ("upright", "stored")


def as_value(given: Any) -> Value:
    if np.ndim(given) == 0:
        return given if given == REST else int(given)
    colour = tuple(map(int, given))
    return colour[0] if len(set(colour)) == 1 else colour


def spelled(value: Value) -> str:
    """Format a value as `7` or `128,64,0`."""
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


def colour_of(value: Any) -> list[int]:
    return list(value) if isinstance(value, tuple) else [value] * 3


def count_values(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values in order, and their counts. Masks have long runs, so only their starts are sorted."""
    flat = codes.ravel()
    starts = np.flatnonzero(np.concatenate([flat[:1] == flat[:1], flat[1:] != flat[:-1]]))
    present, places = np.unique(flat[starts], return_inverse=True)
    return present, np.bincount(places, np.diff(starts, append=flat.size)).astype(np.int64)


_WHOLE_SHARE = 0.4


def is_sparse(mask: np.ndarray, void: int) -> bool:
    """Whether most of an H×W mask is void, and its labels stop short of the boundaries between classes.

    Boundaries are where a model errs. A whole mask beside a region with no data still has them.
    """
    labelled, at_void, between_classes = mask != void, 0, 0
    if labelled.mean() >= _WHOLE_SHARE:
        return False
    for labels, known in ((mask, labelled), (mask.T, labelled.T)):
        at_void += int(np.count_nonzero(known[1:] != known[:-1]))
        between_classes += int(np.count_nonzero((labels[1:] != labels[:-1]) & known[1:] & known[:-1]))
    return at_void > between_classes
