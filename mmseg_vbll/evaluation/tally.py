"""Fixed-size histograms and sums over pixels. Tallies merge by addition."""

from collections.abc import Iterable

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from mmseg_vbll.evaluation.histograms import BINS, bin_of
from mmseg_vbll.evaluation.pixels import PATCH, Pixels
from mmseg_vbll.maps import MAPS

CALIBRATION_BINS = 15
# Histograms are int64 in units of 1/_ONE, since MPS has no float64. A bin holds 2^38 pixels.
_ONE = 2**24

#: Arrays by (map name, statistic). The name is "" for statistics of the probabilities.
MetricState = dict[tuple[str, str], np.ndarray]


def merged(tallies: Iterable[MetricState]) -> MetricState:
    total: MetricState = {}
    for tally in tallies:
        for key, values in tally.items():
            total[key] = total.get(key, 0) + values
    return total


def _patch_sums(values: Tensor) -> Tensor:
    height, width = values.shape
    if height % PATCH or width % PATCH:
        values = pad(values, (0, -width % PATCH, 0, -height % PATCH))
    return values.unflatten(0, (-1, PATCH)).sum(1).unflatten(1, (-1, PATCH)) @ values.new_ones(PATCH)


def _uncertainties(pixels: Pixels) -> dict[str, Tensor]:
    """The maps, each turned so that it rises with uncertainty."""
    maps = dict(pixels.maps)
    for name, values in maps.items():
        if (spec := MAPS[name]).low_is_uncertain:
            # Bins are finest near zero, so 1 − confidence tells 0.9999 from 0.999, and −confidence would not.
            maps[name] = (spec.top if isinstance(spec.top, int | float) else 0) - values
    return maps


class MetricAccumulator:
    """Builds a tally on the pixels' device. Ignored pixels get weight 0, which is faster than masking them out."""

    def __init__(self) -> None:
        self._histograms: dict[tuple[str, str], Tensor] = {}
        self._sums: MetricState = {}

    def tally(self) -> MetricState:
        return {key: values.cpu().numpy() / _ONE for key, values in self._histograms.items()} | self._sums

    def _sum(self, key: tuple[str, str], values: Tensor) -> None:
        self._sums[key] = np.asarray(self._sums.get(key, 0) + values.sum(1).cpu().numpy().sum(dtype=np.float64))

    def _count(self, key: tuple[str, str], shape: tuple[int, ...], index: Tensor, weights: Tensor) -> None:
        """Add fixed-point weights at flat indices."""
        if key not in self._histograms:
            self._histograms[key] = weights.new_zeros(shape)
        self._histograms[key].view(-1).index_add_(0, index.flatten(), weights.flatten())

    def add_mask(self, sparse: bool) -> None:
        """Count the whole masks, and those of strokes."""
        self._sums["", "masks"] = self._sums.get(("", "masks"), 0) + np.array([not sparse, sparse], float)

    def add_unknowns(self, pixels: Pixels, known: Tensor, unknown: Tensor) -> None:
        scored, row = _ONE * (known | unknown), BINS * unknown.int()
        for name, values in _uncertainties(pixels).items():
            self._count((name, "unknown"), (2, BINS), bin_of(values).add_(row), scored)

    def add_labelled(self, pixels: Pixels, labels: Tensor, labelled: Tensor) -> None:
        """Add the statistics that need class labels. `labelled` says which of the H×W `labels` count."""
        classes, labels, weight = len(pixels.probs), labels * labelled, _ONE * labelled
        maps, confidence = _uncertainties(pixels), pixels.maps["confidence"]
        log_likelihood = pixels.log_probs.gather(0, labels[None])[0]
        brier = (pixels.probs.square().sum(0) - 2 * log_likelihood.exp() + 1).clamp(min=0)
        right = (pixels.predicted == labels) & labelled
        weighted_brier, weighted_confidence = ((weight * values).round_().long() for values in (brier, confidence))
        row = BINS * (~right).int()

        self._count(("", "class areas"), (classes,), labels, weight)
        self._sum(("", "log likelihood"), log_likelihood * labelled)
        confidence_bin = (confidence * CALIBRATION_BINS).int().clamp(max=CALIBRATION_BINS - 1)
        cell, shape = pixels.predicted.int() * CALIBRATION_BINS + confidence_bin, (3, classes, CALIBRATION_BINS)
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
