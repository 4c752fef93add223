"""Compare new images with those that were held out from training, by a score that is high for strange ones."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

#: With fewer held-out images, nothing is said.
MIN_HELD_OUT = 3
_FALSE_ALARMS, _CONFIDENCE = 0.05, 0.9
# A large run makes any shift significant, so most of its images must also outscore a held-out one.
_SIGNIFICANCE, _LEAST_AUROC = 0.01, 0.7


class HeldOut(NamedTuple):
    """Each held-out image's `unfamiliarity`, and each class's probability of being `absent` from such an image."""

    unfamiliarity: Sequence[float] = ()
    absent: Sequence[float] | float = 0.5


def unfamiliar_threshold(held_out: ArrayLike) -> float:
    """The score that, with 90% confidence, at most 5% of images like the held-out ones exceed.

    It is a tolerance bound. The distribution-free one needs 45 images, so a higher normal one replaces it.
    """
    from scipy import stats  # slow to import

    scores = np.sort(np.asarray(held_out, float))
    count = len(scores)
    if count < MIN_HELD_OUT:
        return math.inf
    factor = stats.nct.ppf(_CONFIDENCE, count - 1, stats.norm.isf(_FALSE_ALARMS) * math.sqrt(count))
    place = max(int(stats.binom.ppf(1 - _CONFIDENCE, count, _FALSE_ALARMS)), 1)
    return float(max(scores.mean() + factor * scores.std(ddof=1) / math.sqrt(count), scores[-place]))


def is_unfamiliar_run(scores: ArrayLike, held_out: ArrayLike) -> bool:
    """Whether a run's scores are clearly higher than the held-out images', by a Mann–Whitney test."""
    from scipy import stats  # slow to import

    scores, held_out = np.asarray(scores, float), np.asarray(held_out, float)
    if len(held_out) < MIN_HELD_OUT or not len(scores):
        return False
    test = stats.mannwhitneyu(scores, held_out, alternative="greater", method="asymptotic")
    return bool(test.pvalue < _SIGNIFICANCE and test.statistic >= _LEAST_AUROC * len(scores) * len(held_out))
