"""Which images to accept unseen, from a random audit. A higher score means a better image."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import bdtr

from mmseg_vbll.errors import ConfigError

#: The probability with which a threshold for new images keeps its risk.
CONFIDENCE = 0.9
# The strictest threshold that is tried accepts this share of the images, or more if the audit is small.
_FIRST_SHARE = 0.25
_MOST_THRESHOLDS = 200


def check_risk(risk: float) -> None:
    if not 0 < risk < 1:
        raise ConfigError(f"The risk is {risk:g}. Give a share between 0 and 1, such as 0.1 for 10%.")


def _checked(
    audit_scores: ArrayLike, audit_bad: ArrayLike, scores: ArrayLike, risk: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    check_risk(risk)
    audit, bad, others = np.asarray(audit_scores, float), np.asarray(audit_bad), np.asarray(scores, float)
    if audit.ndim != 1 or audit.shape != bad.shape or not np.isin(bad, (0, 1)).all():
        raise ConfigError("`audit_bad` needs one true or false value for each of `audit_scores`.")
    if np.isnan(audit).any() or np.isnan(others).any():
        raise ConfigError("A score is NaN. Leave that image out, or give it -inf to have it reviewed.")
    return audit, bad.astype(bool), others


def _at_least(values: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """For each limit, the number of values that reach it."""
    return len(values) - np.searchsorted(np.sort(values), limits)


def accept(audit_scores: ArrayLike, audit_bad: ArrayLike, scores: ArrayLike, risk: float) -> np.ndarray:
    """True for each of `scores` to accept, by conformal selection (Jin and Candès, 2023).

    If the audited images were drawn at random from them all, the share of bad images among the accepted is at
    most `risk`, on average over audits. Accepting nothing counts as a share of 0.
    """
    audit, bad, others = _checked(audit_scores, audit_bad, scores, risk)
    p_values = (1 + _at_least(audit[bad], others)) / (len(audit) + 1)
    # Benjamini–Hochberg. The allowance keeps 1/10 ≤ 0.1 true in floating point.
    passes = p_values * len(others) <= risk * _at_least(others, others) * (1 + 1e-12)
    return others >= others[passes].min() if passes.any() else passes


def more_labels_needed(
    audit_scores: ArrayLike, audit_bad: ArrayLike, scores: ArrayLike, risk: float
) -> int | None:
    """How many more audited images `accept` needs to accept any, if they turn out as these did.

    None if no audit of these images would do.
    """
    audit, bad, others = _checked(audit_scores, audit_bad, scores, risk)
    allowed = risk * _at_least(others, others) / max(len(others), 1)
    slack = allowed - _at_least(audit[bad], others) / max(len(audit), 1)
    # The least n with (1 + n × the audit's rate of bad images at or above the score) / (n + 1) ≤ allowed.
    needed = ((1 - allowed)[slack > 0] / slack[slack > 0]).min(initial=math.inf) - len(audit)
    return max(math.ceil(needed - 1e-9), 0) if needed <= len(others) - 1 else None


def acceptance_threshold(
    audit_scores: ArrayLike, audit_bad: ArrayLike, scores: ArrayLike, risk: float
) -> float | None:
    """The least score at which to accept new images, or None if the audit supports no threshold.

    With a probability of 90% over audits, at most `risk` of the images that reach it are bad, among images from
    the audit's source. Thresholds get a binomial test from the strictest down, until one fails (Learn then Test;
    Angelopoulos et al., 2021). They are quantiles of `scores`, which must be of other images than the audited.
    An image with the score -inf is never accepted.
    """
    audit, bad, others = _checked(audit_scores, audit_bad, scores, risk)
    if not len(others):
        return None
    # The order must not depend on the audit, so it starts where enough audited images are likely to lie above.
    shares = np.linspace(_FIRST_SHARE, 1, _MOST_THRESHOLDS)
    # This many audited images, all good, are the fewest that pass the test.
    fewest = math.ceil(math.log(1 - CONFIDENCE) / math.log(1 - risk))
    shares = shares[bdtr(min(fewest - 1, len(audit)), len(audit), shares) <= 0.05]
    lowest = others[others > -math.inf].min(initial=math.inf)
    thresholds = np.maximum(np.quantile(others, 1 - shares, method="lower"), lowest)
    p_values = bdtr(_at_least(audit[bad], thresholds), _at_least(audit, thresholds), risk)
    passed = thresholds[np.logical_and.accumulate(p_values <= 1 - CONFIDENCE)]
    return float(passed[-1]) if len(passed) else None
