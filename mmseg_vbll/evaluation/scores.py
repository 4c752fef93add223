"""Compute the metrics from a MetricState.

Its histograms' bins run from the most certain pixels to the least. A bin's pixels are ties.
"""

import numpy as np
import torch

from mmseg_vbll.evaluation.state import CALIBRATION_BINS, MetricState, bin_of

_CURVE_STEPS = 10_000


def class_iou(correct: np.ndarray, predicted: np.ndarray, labelled: np.ndarray) -> np.ndarray:
    """Each class's IoU in percent, from its three areas. NaN where it is neither predicted nor labelled."""
    with np.errstate(invalid="ignore"):
        return 100 * correct / (predicted + labelled - correct)


def detection_scores(negatives: np.ndarray, positives: np.ndarray) -> dict[str, float]:
    """AUROC, average precision, and the false positive rate at 95% recall. NaN if either kind is absent."""
    if not negatives.any() or not positives.any():
        return dict.fromkeys(("AUROC", "AP", "FPR95"), float("nan"))
    used = negatives + positives > 0
    negatives, positives = negatives[used][::-1], positives[used][::-1]
    false, true = negatives.cumsum(), positives.cumsum()
    return dict(
        AUROC=float((negatives * (true - positives / 2)).sum() / (false[-1] * true[-1])),
        AP=float((positives * true / (true + false)).sum() / true[-1]),
        FPR95=float(false[np.searchsorted(true, 0.95 * true[-1])] / false[-1]),
    )


def _sum_of_most_certain(pixels: np.ndarray, totals: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Sum the bins' `totals` over each of these `shares` of the pixels, most certain first."""
    used = pixels > 0
    return np.interp(shares * pixels.sum(), np.r_[0, pixels[used].cumsum()], np.r_[0, totals[used].cumsum()])


def risk_curve(pixels: np.ndarray, losses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Evenly spaced coverages, and at each the mean loss of that share of pixels, most certain first."""
    coverage = (np.arange(_CURVE_STEPS) + 0.5) / _CURVE_STEPS
    return coverage, _sum_of_most_certain(pixels, losses, coverage) / (coverage * pixels.sum())


def calibration_error(pixels: np.ndarray, correct: np.ndarray, confidence: np.ndarray) -> np.ndarray:
    """The ECE over the last axis, from each bin's pixels, correct pixels and summed confidence."""
    return np.abs(correct - confidence).sum(-1) / pixels.sum(-1)


def sample_calibration_error(
    correct: np.ndarray, confidence: np.ndarray, weights: np.ndarray | float = 1.0
) -> float:
    """The ECE of N predictions, from whether each is correct, its confidence and its weight."""
    bins = np.minimum((confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    sums = (np.bincount(bins, weights * values) for values in (np.ones(len(bins)), correct, confidence))
    return float(calibration_error(*sums))


def _equal_count_calibration_error(pixels: np.ndarray, correct: np.ndarray, confidence: np.ndarray) -> float:
    """The ECE once a fine histogram is regrouped into bins of equally many pixels."""
    gaps = np.diff(_sum_of_most_certain(pixels, correct - confidence, np.linspace(0, 1, CALIBRATION_BINS + 1)))
    return float(np.abs(gaps).sum() / pixels.sum())


def _patch_agreement(accurate: np.ndarray, inaccurate: np.ndarray, first_uncertain_bin: int) -> float:
    """PAvPU: the share of patches that are accurate and certain, or inaccurate and uncertain."""
    agreeing = accurate[:first_uncertain_bin].sum() + inaccurate[first_uncertain_bin:].sum()
    return float(agreeing / (accurate.sum() + inaccurate.sum()))


def class_areas(state: MetricState) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each class's correct, predicted and labelled pixels."""
    predicted, correct, _ = state["", "calibration"].sum(2)
    return correct, predicted, state["", "class areas"]


def calibration_scores(state: MetricState) -> dict[str, float]:
    by_class = state["", "calibration"]
    pixels = by_class[0].sum()
    right, wrong = state["confidence", "wrong"]
    return dict(
        NLL=float(-state["", "log likelihood"] / pixels),
        Brier=float(state["", "brier"][1].sum() / pixels),
        ECE=float(calibration_error(*by_class.sum(1))),
        ECE_equal_count=_equal_count_calibration_error(right + wrong, right, state["", "confidence"]),
        ECE_per_class=float(calibration_error(*by_class[:, by_class[0].any(1)]).mean()),
    )


def _error_scores(state: MetricState, name: str) -> dict[str, float]:
    right, wrong = state[name, "wrong"]
    detection = detection_scores(right, wrong)
    sparsified, oracle = risk_curve(right + wrong, state[name, "brier"])[1], risk_curve(*state["", "brier"])[1]
    accurate, inaccurate = state[name, "patches"]
    patch_mean = torch.tensor(state[name, "patch sum"] / (accurate + inaccurate).sum())
    return dict(
        error_AUROC=detection["AUROC"],
        error_AP=detection["AP"],
        AURC=float(risk_curve(right + wrong, wrong)[1].mean()),
        AUSE=float((sparsified - oracle).mean() / max(oracle[-1], 1e-30)),
        PAvPU=_patch_agreement(accurate, inaccurate, int(bin_of(patch_mean)) + 1),
    )


def map_scores(state: MetricState) -> dict[str, dict[str, float]]:
    """Each map's scores for detecting errors and unknown objects, where the state has them."""
    scores: dict[str, dict[str, float]] = {}
    for (name, kind), values in state.items():
        if kind == "wrong":
            scores.setdefault(name, {}).update(_error_scores(state, name))
        elif kind == "unknown":
            detection = {f"unknown_{score}": value for score, value in detection_scores(*values).items()}
            scores.setdefault(name, {}).update(detection)
    return scores
