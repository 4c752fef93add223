"""Tell a mask of strokes or points from a whole one. Scores on the first are far too high."""

import numpy as np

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
