"""Judge the objects of one image or window against its labels."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from mmseg_vbll.objects.finding import numbered
from mmseg_vbll.objects.matching import matches, regions_of, shares_in_window
from mmseg_vbll.runs.folder import RunFolder


class ClassVerdict(NamedTuple):
    """What the labels say of one class's objects.

    Attributes:
        real: the numbers of the predicted ones that are real.
        hidden: those of the ones that lie mostly on void. For the count and the area, they are taken as right.
        labelled: how many the labels have, without those that a window cuts.
        count_error: the true count less the predicted one. An object that a window cuts counts in part.
        count_doubt: how far off those parts may be, where the labels and the prediction disagree on them.
        pixels: the true area.
        by_shape: whether the labels did not tell touching objects apart, so that they were split.
    """

    real: Collection[int]
    hidden: Collection[int]
    labelled: int
    count_error: float
    count_doubt: float
    pixels: int
    by_shape: bool


def judge_objects(
    run: RunFolder, name: str, label: int, labelled: np.ndarray, void: np.ndarray, by_shape: bool = False
) -> ClassVerdict:
    """Compare a class's objects with the H×W numbers of the `labelled` ones."""
    objects = {number: found for number, found in run.objects_at(name).items() if found.label == label}
    predicted, cut_sides = numbered(objects, run.place(name)[1]), run.cut_sides(name)
    sizes = np.bincount(predicted.ravel())
    is_hidden = 2 * np.bincount(predicted[void & (predicted > 0)], minlength=len(sizes)) > sizes
    predicted[is_hidden[predicted]] = 0

    # What a window leaves of a predicted object is counted just as it would be of a labelled one.
    pieces = regions_of(predicted) if any(cut_sides) else predicted
    shares = true_shares, piece_shares = [shares_in_window(numbers, cut_sides) for numbers in (labelled, pieces)]
    unmatched = np.concatenate([np.delete(*pair) for pair in zip(shares, matches(labelled, pieces), strict=True)])
    numbers, partners = matches(predicted, labelled)
    return ClassVerdict(
        # Beyond the window, a labelled object that it cuts may be of any size.
        real={*numbers[true_shares[partners] == 1].tolist()},
        hidden={*np.flatnonzero(is_hidden).tolist()},
        labelled=int((true_shares == 1).sum()),
        count_error=float(true_shares.sum() - piece_shares.sum()),
        count_doubt=float(((unmatched > 0) & (unmatched < 1)).sum() / 2),
        pixels=int(np.count_nonzero(labelled) + sizes[is_hidden].sum()),
        by_shape=by_shape,
    )
