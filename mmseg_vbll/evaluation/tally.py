"""Sums over pixels, of a size that does not depend on how many there are. Tallies merge by addition."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from mmseg_vbll.evaluation.histograms import BINS, bin_of, count
from mmseg_vbll.evaluation.pixels import Pixels

CALIBRATION_BINS = 15
_PATCH = 4

#: Each array under the name of the map that it describes, or "" for none, and its own name.
Tally = dict[tuple[str, str], np.ndarray]


def add_to(total: Tally, part: Mapping[tuple[str, str], np.ndarray]) -> None:
    for key, values in part.items():
        if key in total:
            total[key] += values
        else:
            total[key] = values.copy()


def _by_outcome(bins: Tensor, outcome: Tensor) -> np.ndarray:
    """2×BINS: a histogram of the pixels whose outcome is false, and one of the others."""
    return count(bins + BINS * outcome, 2 * BINS).reshape(2, BINS)


def tally_unknowns(pixels: Pixels, known: Tensor, unknown: Tensor) -> Tally:
    scored = known | unknown
    return {
        (name, "unknown"): _by_outcome(bin_of(values[scored]), unknown[scored])
        for name, values in pixels.maps.items()
    }


def tally_labelled(pixels: Pixels, labels: Tensor, labelled: Tensor) -> Tally:
    """Everything that needs class labels. `labelled` says which of the H×W `labels` count."""
    classes = len(pixels.log_probs)
    log_likelihood = pixels.log_probs.gather(0, (labels * labelled)[None])[0][labelled]
    brier = ((2 * pixels.log_probs).exp().sum(0)[labelled] - 2 * log_likelihood.exp() + 1).clamp(min=0)
    predicted, confidence = pixels.predicted[labelled], pixels.confidence[labelled]
    wrong = predicted != labels[labelled]

    confidence_bin = (confidence * CALIBRATION_BINS).long().clamp(max=CALIBRATION_BINS - 1)
    cell, cells = predicted * CALIBRATION_BINS + confidence_bin, classes * CALIBRATION_BINS
    calibration = np.stack([count(cell, cells, weights) for weights in (None, ~wrong, confidence)])
    brier_bin = bin_of(brier)
    tally: Tally = {
        ("", "class areas"): count(labels[labelled], classes),
        ("", "log likelihood"): np.array(float(log_likelihood.sum(dtype=torch.float64))),
        ("", "calibration"): calibration.reshape(3, classes, CALIBRATION_BINS),
        ("", "confidence"): count(bin_of(1 - confidence), BINS, confidence),
        ("", "brier"): np.stack([count(brier_bin, BINS), count(brier_bin, BINS, brier)]),
    }
    for name, values in pixels.maps.items():
        bins = bin_of(values[labelled])
        tally[name, "wrong"] = _by_outcome(bins, wrong)
        tally[name, "brier"] = count(bins, BINS, brier)
    return tally | _tally_patches(pixels, labels, labelled)


def _tally_patches(pixels: Pixels, labels: Tensor, labelled: Tensor) -> Tally:
    def patch_sums(values: Tensor) -> Tensor:
        return avg_pool2d((values * labelled).float()[None], _PATCH, ceil_mode=True, divisor_override=1)[0]

    areas = patch_sums(labelled)
    used = areas > 0
    inaccurate = (2 * patch_sums(pixels.predicted == labels) <= areas)[used]
    tally: Tally = {}
    for name, values in pixels.maps.items():
        means = patch_sums(values)[used] / areas[used]
        tally[name, "patches"] = _by_outcome(bin_of(means), inaccurate)
        tally[name, "patch sum"] = np.array(float(means.sum(dtype=torch.float64)))
    return tally
