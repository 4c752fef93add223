"""Each class's share of a run, corrected by a random audit."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mmseg_vbll.errors import ConfigError

#: A class that fewer audited images hold or are predicted to hold gets no interval.
MIN_OCCURRENCES = 5
# However small a class is predicted to be, the model may have missed this share of an image.
_LEAST_UNSEEN_ERROR = 0.4
_DRAWS, _DRAWS_AT_ONCE = 10_000, 500


class Shares(NamedTuple):
    """K values each. `low` and `high` bound a 95% interval, and are NaN for a class that is too rare."""

    predicted: np.ndarray
    share: np.ndarray
    low: np.ndarray
    high: np.ndarray


def _upper_bound(errors: np.ndarray, possible: np.ndarray) -> np.ndarray:
    """Gaffke's (2005) 97.5% bound on the mean of each column of the audit's n×K `errors`.

    It adds one unseen error. That stands for N/n images, so it is the mean of the largest so many of the N×K
    `possible` errors.
    """
    unseen = np.sort(possible, 0)[-math.ceil(len(possible) / len(errors)) :].mean(0)
    rng, values = np.random.default_rng(0), np.vstack([errors, np.maximum(unseen, errors.max(0))])
    means = [rng.dirichlet(np.ones(len(values)), _DRAWS_AT_ONCE) @ values for _ in range(_DRAWS // _DRAWS_AT_ONCE)]
    return np.quantile(np.vstack(means), 0.975, axis=0)


def corrected_mean(errors: np.ndarray, most_false: np.ndarray, most_missed: np.ndarray) -> np.ndarray:
    """3×K: the mean error of N images and its 95% interval, from the n×K `errors` of a random sample of them.

    The N×K `most_false` and `most_missed` say how far each image's prediction could be too high and too low.
    """
    error, shrinking = errors.mean(0), np.sqrt(1 - len(errors) / len(most_false))
    below, above = _upper_bound(-errors, most_false) + error, _upper_bound(errors, most_missed) - error
    return np.array([error, error - shrinking * below, error + shrinking * above])


def estimate_shares(
    predicted: ArrayLike, audited: ArrayLike, truth: ArrayLike, areas: ArrayLike | None = None
) -> Shares:
    """Each class's share of N images together: the predicted one, plus the audit's mean error.

    Errors are rare and large, so an audit often sees none. The interval allows for one that it did not see.

    Args:
        predicted: N×K, each class's predicted share of each image.
        audited: the indices of n images that were drawn at random.
        truth: n×K, their true shares.
        areas: the N images' areas, if they differ.
    """
    shares, audited, truth = np.asarray(predicted, float), np.asarray(audited, int), np.asarray(truth, float)
    weights = np.ones(len(shares)) if areas is None else np.asarray(areas, float)
    if shares.ndim != 2 or truth.shape != shares[audited].shape or len(np.unique(audited)) < len(audited):
        raise ConfigError("`truth` needs one row of class shares for each of `audited`, which may not repeat.")
    weights = weights[:, None] / weights.mean()
    mean = (weights * shares).mean(0)
    if len(audited) < min(3, len(shares)):
        return Shares(mean, *np.full((3, len(mean)), np.nan))
    errors = weights[audited] * (truth - shares[audited])
    # All that is predicted in an image may be false. What is missed may be as large as the class ever is.
    largest = np.vstack([shares, truth]).max(0, initial=_LEAST_UNSEEN_ERROR)
    estimates = mean + corrected_mean(errors, weights * shares, weights * np.minimum(largest, 1 - shares))
    if len(mean) == 2 and np.allclose(np.vstack([shares, truth]).sum(1), 1, atol=1e-4):
        # Of two classes, each is what the other leaves.
        estimates[1:] = (
            np.maximum(estimates[1], 1 - estimates[2, ::-1]),
            np.minimum(estimates[2], 1 - estimates[1, ::-1]),
        )
    if len(audited) < len(shares):
        estimates[1:, ((shares[audited] > 0) | (truth > 0)).sum(0) < MIN_OCCURRENCES] = np.nan
    # The other images hold between none and all of the class.
    known = (weights[audited] * truth).sum(0) / len(shares)
    return Shares(mean, *estimates.clip(known, known + np.delete(weights, audited).sum() / len(shares)))
