"""Sums over pixels, of a size that does not depend on how many there are. Tallies merge by addition."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from mmseg_vbll.evaluation.histograms import BINS, bin_of
from mmseg_vbll.evaluation.pixels import PATCH, Pixels

CALIBRATION_BINS = 15

#: Each array under the name of the map that it describes, or "" for none, and its own name.
Tally = dict[tuple[str, str], np.ndarray]


def merged(tallies: Iterable[Tally]) -> Tally:
    total: Tally = {}
    for tally in tallies:
        for key, values in tally.items():
            total[key] = total.get(key, 0) + values
    return total


def _patch_sums(values: Tensor) -> Tensor:
    height, width = values.shape
    if height % PATCH or width % PATCH:
        values = pad(values, (0, -width % PATCH, 0, -height % PATCH))
    return values.unflatten(0, (-1, PATCH)).sum(1).unflatten(1, (-1, PATCH)) @ values.new_ones(PATCH)


class Counter:
    """Builds a tally on the pixels' own device. Pixels that do not count get weight 0, which beats selecting."""

    def __init__(self) -> None:
        self._sums: dict[tuple[str, str], Tensor] = {}

    def tally(self) -> Tally:
        return {key: values.cpu().numpy() for key, values in self._sums.items()}

    def _array(self, key: tuple[str, str], like: Tensor, *shape: int) -> Tensor:
        if key not in self._sums:
            self._sums[key] = like.new_zeros(shape, dtype=torch.float64)
        return self._sums[key]

    def _sum(self, key: tuple[str, str], values: Tensor) -> None:
        self._array(key, values).add_(values.sum(dtype=torch.float64))

    def _count(self, key: tuple[str, str], shape: tuple[int, ...], index: Tensor, weights: Tensor) -> None:
        """Add the weights at flat indices."""
        self._array(key, index, *shape).view(-1).index_add_(0, index.flatten(), weights.double().flatten())

    def add_unknowns(self, pixels: Pixels, known: Tensor, unknown: Tensor) -> None:
        scored, row = (known | unknown).double(), BINS * unknown.int()
        for name, values in pixels.maps.items():
            self._count((name, "unknown"), (2, BINS), bin_of(values).add_(row), scored)

    def add_labelled(self, pixels: Pixels, labels: Tensor, labelled: Tensor) -> None:
        """Everything that needs class labels. `labelled` says which of the H×W `labels` count."""
        classes, labels, weight = len(pixels.probs), labels * labelled, labelled.double()
        log_likelihood = pixels.log_probs.gather(0, labels[None])[0]
        brier = (pixels.probs.square().sum(0) - 2 * log_likelihood.exp() + 1).clamp(min=0)
        right = (pixels.predicted == labels) & labelled
        weighted_brier, weighted_confidence, row = (
            weight * brier,
            weight * pixels.confidence,
            BINS * (~right).int(),
        )

        self._count(("", "class areas"), (classes,), labels, weight)
        self._sum(("", "log likelihood"), log_likelihood * weight)
        confidence_bin = (pixels.confidence * CALIBRATION_BINS).int().clamp(max=CALIBRATION_BINS - 1)
        cell, shape = pixels.predicted.int() * CALIBRATION_BINS + confidence_bin, (3, classes, CALIBRATION_BINS)
        for layer, weights in enumerate((weight, right, weighted_confidence)):
            self._count(("", "calibration"), shape, cell + layer * classes * CALIBRATION_BINS, weights)
        bins = bin_of(brier)
        self._count(("", "brier"), (2, BINS), bins, weight)
        self._count(("", "brier"), (2, BINS), bins + BINS, weighted_brier)
        for name, values in pixels.maps.items():
            bins = bin_of(values)
            self._count((name, "brier"), (BINS,), bins, weighted_brier)
            if name == "confidence":
                self._count(("", "confidence"), (BINS,), bins, weighted_confidence)
            self._count((name, "wrong"), (2, BINS), bins.add_(row), weight)
        self._add_patches(pixels, right.float(), labelled.float())

    def _add_patches(self, pixels: Pixels, right: Tensor, labelled: Tensor) -> None:
        areas = _patch_sums(labelled)
        used, row = areas > 0, BINS * (2 * _patch_sums(right) <= areas).int()
        for name, values in pixels.maps.items():
            means = _patch_sums(values * labelled) / areas.clamp(min=1)
            self._count((name, "patches"), (2, BINS), bin_of(means).add_(row), used)
            self._sum((name, "patch sum"), means)
