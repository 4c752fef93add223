"""Compare predicted objects with labelled ones. Both come as H×W arrays, with a number from 1 on each object."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from skimage import measure, segmentation

from mmseg_vbll.objects.cleaning import split_touching
from mmseg_vbll.objects.settings import STRAY_PIXELS

#: An object is real if it has at least this IoU with a labelled one of its class.
LEAST_IOU = 0.5


def regions_of(numbers: np.ndarray) -> np.ndarray:
    """Number each connected region of one value, without 0 and stray pixels."""
    regions = measure.label(numbers)
    sizes = np.bincount(regions.ravel())
    return segmentation.relabel_sequential(regions * (sizes >= STRAY_PIXELS)[regions])[0]


def labelled_objects(mask: np.ndarray, instances: np.ndarray | None = None, split: bool = False) -> np.ndarray:
    """The objects in a class's mask. Any H×W `instances` tell them apart, and they may be `split` by shape too."""
    mask = split_touching(mask) if split else mask
    return regions_of(mask if instances is None else (instances.astype(np.int64) + 1) * mask)


def matches(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of the objects that overlap enough, pair by pair. None is in two pairs."""
    both = (first > 0) & (second > 0)
    shape = first.max() + 1, second.max() + 1
    shared = sparse.coo_array((np.ones(both.sum()), (first[both], second[both])), shape)
    shared.sum_duplicates()
    sizes = np.bincount(first.ravel())[shared.row] + np.bincount(second.ravel())[shared.col]
    pairs = np.array([shared.row, shared.col])[:, shared.data >= LEAST_IOU * (sizes - shared.data)]
    # Both halves of an object have an IoU of a half with it.
    for side in range(2):
        pairs = pairs[:, np.unique(pairs[side], return_index=True)[1]]
    return pairs[0], pairs[1]


def shares_in_window(numbers: np.ndarray, cut_sides: Sequence[bool]) -> np.ndarray:
    """What each number counts for: 1, halved for each side that cuts it: top, bottom, left or right."""
    shares = (np.bincount(numbers.ravel()) > 0).astype(float)
    for is_cut, side in zip(cut_sides, (numbers[0], numbers[-1], numbers[:, 0], numbers[:, -1]), strict=True):
        shares[np.unique(side)] /= 2 if is_cut else 1
    shares[0] = 0
    return shares
