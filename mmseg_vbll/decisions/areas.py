"""Each class's share of a run, corrected by a random audit: the regression estimator of survey sampling."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from mmseg_vbll.errors import ConfigError

#: A class that fewer audited images hold or are predicted to hold gets no interval.
MIN_OCCURRENCES = 5


class Shares(NamedTuple):
    """K values each. `low` and `high` bound a 95% interval, and are NaN for a class that is too rare."""

    predicted: np.ndarray
    share: np.ndarray
    low: np.ndarray
    high: np.ndarray


def _regression(sums: np.ndarray, run_mean: np.ndarray, run_variance: np.ndarray) -> np.ndarray:
    """`sums` are the audit's weighted sums of 1, f, y, f² and f·y, for predicted shares f and true shares y."""
    count, f, y, ff, fy = sums
    # One typical image's worth of evidence for a slope of 1 keeps it sane where the audit's f hardly varies.
    prior = run_variance + 1e-12
    slope = (fy - f * y / count + prior) / (ff - f * f / count + prior)
    return y / count + slope * (run_mean - f / count)


def estimate_shares(
    predicted: ArrayLike, audited: ArrayLike, truth: ArrayLike, areas: ArrayLike | None = None
) -> Shares:
    """Each class's share of N images together. The interval is Student's, with the jackknife's standard error.

    Args:
        predicted: N×K, each class's predicted share of each image.
        audited: the indices of n images that were drawn at random.
        truth: n×K, their true shares.
        areas: the N images' areas, if they differ.
    """
    every, audited, y = np.asarray(predicted, float), np.asarray(audited, int), np.asarray(truth, float)
    weights = np.ones(len(every)) if areas is None else np.asarray(areas, float)
    if every.ndim != 2 or y.shape != every[audited].shape or len(np.unique(audited)) < len(audited):
        raise ConfigError("`truth` needs one row of class shares for each of `audited`, which may not repeat.")
    weights, count = weights / weights.mean(), len(audited)
    mean = weights @ every / len(every)
    if count < 3:
        return Shares(mean, *np.full((3, len(mean)), np.nan))
    variance, f = weights @ (every - mean) ** 2 / len(every), every[audited]
    terms = np.stack([np.ones_like(f), f, y, f * f, f * y]) * weights[audited, None]
    share = _regression(terms.sum(1), mean, variance)
    left_out = _regression(terms.sum(1, keepdims=True) - terms, mean, variance)
    error = np.sqrt((1 - count / len(every)) * (count - 1) * left_out.var(0))
    margin = stats.t.ppf(0.975, count - 2) * error
    if count < len(every):
        margin[((f > 0) | (y > 0)).sum(0) < MIN_OCCURRENCES] = np.nan
    return Shares(mean, *np.clip([share, share - margin, share + margin], 0, 1))
