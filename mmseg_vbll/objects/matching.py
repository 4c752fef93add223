"""Compare predicted objects with labelled ones. Both come as H×W arrays, with a number from 1 on each object."""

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


def labelled_objects(mask: np.ndarray, instances: np.ndarray | None, split: bool) -> np.ndarray:
    """The objects in a class's mask. Without `instances`, which tell them apart, they may be `split` by shape."""
    if instances is not None:
        return regions_of((instances.astype(np.int64) + 1) * mask)
    return regions_of(split_touching(mask) if split else mask)


def real_objects(predicted: np.ndarray, labelled: np.ndarray) -> np.ndarray:
    """The numbers of the predicted objects that are real. A labelled one vouches for only one of them."""
    both = (predicted > 0) & (labelled > 0)
    if not both.any():
        return np.zeros(0, int)
    shared = sparse.coo_array((np.ones(both.sum()), (predicted[both], labelled[both])))
    shared.sum_duplicates()
    sizes = np.bincount(predicted.ravel())[shared.row] + np.bincount(labelled.ravel())[shared.col]
    matched = shared.data >= LEAST_IOU * (sizes - shared.data)
    return shared.row[matched][np.unique(shared.col[matched], return_index=True)[1]]


def count_in_window(numbers: np.ndarray, cut_sides: tuple[bool, bool, bool, bool]) -> float:
    """How many objects there are. One counts half for each side that cuts it: top, bottom, left or right."""
    weights = (np.bincount(numbers.ravel()) > 0).astype(float)
    for is_cut, side in zip(cut_sides, (numbers[0], numbers[-1], numbers[:, 0], numbers[:, -1]), strict=True):
        weights[np.unique(side)] /= 2 if is_cut else 1
    return float(weights[1:].sum())
