"""Scores from histograms whose bins run from the most certain pixels to the least. A bin's pixels are ties."""

import numpy as np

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
    used = pixels > 0
    return np.interp(shares * pixels.sum(), np.r_[0, pixels[used].cumsum()], np.r_[0, totals[used].cumsum()])


def risk_curve(pixels: np.ndarray, losses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Evenly spaced coverages, and at each the mean loss of that share of pixels, most certain first."""
    coverage = (np.arange(_CURVE_STEPS) + 0.5) / _CURVE_STEPS
    return coverage, _sum_of_most_certain(pixels, losses, coverage) / (coverage * pixels.sum())


def calibration_error(pixels: np.ndarray, correct: np.ndarray, confidence: np.ndarray) -> np.ndarray:
    """The ECE over the last axis, from each bin's pixels, correct pixels and summed confidence."""
    return np.abs(correct - confidence).sum(-1) / pixels.sum(-1)


def equal_count_calibration_error(
    pixels: np.ndarray, correct: np.ndarray, confidence: np.ndarray, bins: int
) -> float:
    """The ECE once a fine histogram is regrouped into `bins` of equally many pixels."""
    gaps = np.diff(_sum_of_most_certain(pixels, correct - confidence, np.linspace(0, 1, bins + 1)))
    return float(np.abs(gaps).sum() / pixels.sum())


def patch_agreement(accurate: np.ndarray, inaccurate: np.ndarray, first_uncertain_bin: int) -> float:
    """PAvPU: the share of patches that are accurate and certain, or inaccurate and uncertain."""
    agreeing = accurate[:first_uncertain_bin].sum() + inaccurate[first_uncertain_bin:].sum()
    return float(agreeing / (accurate.sum() + inaccurate.sum()))
