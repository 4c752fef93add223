"""Accumulate the fixed-size histograms and sums that all metrics are computed from.

A histogram's bin is a float32's sign, exponent and first 9 mantissa bits. It is under 0.2% wide, at 1e-6 as at 1,
so no range has to be chosen.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from mmseg_vbll.evaluation.blocks import PATCH, ProbabilityBlock
from mmseg_vbll.maps import MAPS

_DROPPED_BITS = 14
BINS = 2 ** (32 - _DROPPED_BITS)
CALIBRATION_BINS = 15
# Histograms are int64 in units of 1/_ONE, since MPS has no float64. A bin holds 2^38 pixels.
_ONE = 2**24

#: Arrays by (map name, statistic). The name is "" for statistics of the probabilities. Runs store these keys.
#:
#: ("", "masks")            2: the whole masks, and those of strokes
#: ("", "class areas")      K: labelled pixels
#: ("", "log likelihood")   its sum
#: ("", "calibration")      3×K×CALIBRATION_BINS: pixels, correct pixels and summed confidence, by predicted class
#: ("", "brier")            2×BINS: pixels and summed Brier score, by that score
#: ("", "confidence")       BINS: summed confidence, by 1 − confidence
#: (map, "brier")           BINS: summed Brier score
#: (map, "wrong")           2×BINS: right and wrong pixels
#: (map, "unknown")         2×BINS: pixels of known and of unknown objects
#: (map, "patches")         2×BINS: accurate and inaccurate patches, by their mean
#: (map, "patch sum")       the sum of those means
MetricState = dict[tuple[str, str], np.ndarray]


def sum_states(states: Iterable[MetricState]) -> MetricState:
    """Return the state of all the states' pixels together."""
    total: MetricState = {}
    for state in states:
        for key, values in state.items():
            total[key] = total.get(key, 0) + values
    return total


def bin_of(values: Tensor) -> Tensor:
    """Return each value's bin, as int32. A larger value never has a smaller bin."""
    # Adding zero turns −0.0 into 0.0.
    bits = (values.float() + 0.0).view(torch.int32).bitwise_right_shift_(_DROPPED_BITS)
    # Negative floats count down as their bits count up.
    return bits.bitwise_xor_((bits >> 31).bitwise_and_(BINS // 2 - 1)).add_(BINS // 2)


def _patch_sums(values: Tensor) -> Tensor:
    """Sum H×W values over each PATCH×PATCH square."""
    height, width = values.shape
    if height % PATCH or width % PATCH:
        values = pad(values, (0, -width % PATCH, 0, -height % PATCH))
    return values.unflatten(0, (-1, PATCH)).sum(1).unflatten(1, (-1, PATCH)) @ values.new_ones(PATCH)


def _uncertainties(block: ProbabilityBlock) -> dict[str, Tensor]:
    """Return the block's maps, negated where that makes them rise with uncertainty."""
    maps = dict(block.maps)
    for name, values in maps.items():
        if (spec := MAPS[name]).low_is_uncertain:
            # Bins are finest near zero, so 1 − confidence tells 0.9999 from 0.999, and −confidence would not.
            maps[name] = (spec.top if isinstance(spec.top, int | float) else 0) - values
    return maps


class MetricAccumulator:
    """Builds a state on the pixels' device. Ignored pixels get weight 0, which is faster than masking them out."""

    def __init__(self) -> None:
        self._histograms: dict[tuple[str, str], Tensor] = {}
        self._sums: MetricState = {}

    def state(self) -> MetricState:
        return {key: values.cpu().numpy() / _ONE for key, values in self._histograms.items()} | self._sums

    def _sum(self, key: tuple[str, str], values: Tensor) -> None:
        self._sums[key] = np.asarray(self._sums.get(key, 0) + values.sum(1).cpu().numpy().sum(dtype=np.float64))

    def _count(self, key: tuple[str, str], shape: tuple[int, ...], index: Tensor, weights: Tensor) -> None:
        """Add fixed-point weights at flat indices."""
        if key not in self._histograms:
            self._histograms[key] = weights.new_zeros(shape)
        self._histograms[key].view(-1).index_add_(0, index.flatten(), weights.flatten())

    def add_mask(self, sparse: bool) -> None:
        """Count one mask, which is `sparse` if it holds only strokes."""
        self._sums["", "masks"] = self._sums.get(("", "masks"), 0) + np.array([not sparse, sparse], float)

    def add_unknowns(self, block: ProbabilityBlock, known: Tensor, unknown: Tensor) -> None:
        """Add the statistics for detecting unknown objects. `known` and `unknown` are H×W booleans."""
        scored, row = _ONE * (known | unknown), BINS * unknown.int()
        for name, values in _uncertainties(block).items():
            self._count((name, "unknown"), (2, BINS), bin_of(values).add_(row), scored)

    def add_labelled(self, block: ProbabilityBlock, labels: Tensor, labelled: Tensor) -> None:
        """Add the statistics that need class labels. `labelled` says which of the H×W `labels` count."""
        classes, labels, weight = len(block.probs), labels * labelled, _ONE * labelled
        maps, confidence = _uncertainties(block), block.maps["confidence"]
        log_likelihood = block.log_probs.gather(0, labels[None])[0]
        brier = (block.probs.square().sum(0) - 2 * log_likelihood.exp() + 1).clamp(min=0)
        right = (block.predicted == labels) & labelled
        weighted_brier, weighted_confidence = ((weight * values).round_().long() for values in (brier, confidence))
        row = BINS * (~right).int()

        self._count(("", "class areas"), (classes,), labels, weight)
        self._sum(("", "log likelihood"), log_likelihood * labelled)
        confidence_bin = (confidence * CALIBRATION_BINS).int().clamp(max=CALIBRATION_BINS - 1)
        cell, shape = block.predicted.int() * CALIBRATION_BINS + confidence_bin, (3, classes, CALIBRATION_BINS)
        for layer, weights in enumerate((weight, _ONE * right, weighted_confidence)):
            self._count(("", "calibration"), shape, cell + layer * classes * CALIBRATION_BINS, weights)
        bins = bin_of(brier)
        self._count(("", "brier"), (2, BINS), bins, weight)
        self._count(("", "brier"), (2, BINS), bins + BINS, weighted_brier)
        for name, values in maps.items():
            bins = bin_of(values)
            self._count((name, "brier"), (BINS,), bins, weighted_brier)
            if name == "confidence":
                self._count(("", "confidence"), (BINS,), bins, weighted_confidence)
            self._count((name, "wrong"), (2, BINS), bins.add_(row), weight)
        self._add_patches(maps, right.float(), labelled.float())

    def _add_patches(self, maps: dict[str, Tensor], right: Tensor, labelled: Tensor) -> None:
        areas = _patch_sums(labelled)
        used, row = _ONE * (areas > 0), BINS * (2 * _patch_sums(right) <= areas).int()
        for name, values in maps.items():
            means = _patch_sums(values * labelled) / areas.clamp(min=1)
            self._count((name, "patches"), (2, BINS), bin_of(means).add_(row), used)
            self._sum((name, "patch sum"), means)
