"""Which images to label: at random for an audit, or informative and varied ones for training."""

import numpy as np
from numpy.typing import ArrayLike

# Candidates for training: this many for each image that is wanted, and no fewer than the second.
_CANDIDATES_EACH, _LEAST_CANDIDATES = 5, 200


def draw_audit(total: int, count: int, seed: int = 0, taken: ArrayLike = ()) -> np.ndarray:
    """`count` of `total` indices at random, other than those `taken`. A larger count extends a smaller one."""
    order = np.random.default_rng(seed).permutation(total)
    return order[~np.isin(order, taken)][:count]


def looks_random(values: ArrayLike, audited: ArrayLike, false_alarms: float = 0.01) -> bool:
    """Whether the `audited` indices' values are distributed like the others', by a Kolmogorov–Smirnov test.

    It wrongly says no to this share of random samples. A yes is no proof.
    """
    from scipy import stats  # slow to import

    values, audited = np.asarray(values, float), np.asarray(audited, int)
    others = np.delete(values, audited)
    if not (len(others) and len(audited)):
        return True
    return bool(stats.ks_2samp(values[audited], others, method="asymp").pvalue >= false_alarms)


def average_ranks(values: ArrayLike) -> np.ndarray:
    """Ranks from 1, in which ties share their mean. As `scipy.stats.rankdata`, which is slow to import."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[places]


def _weights(information: ArrayLike) -> np.ndarray:
    """Ranks as shares, so that a score's scale plays no part."""
    ranks = average_ranks(information)
    return ranks / len(ranks)


def training_candidates(information: ArrayLike, count: int, seed: int = 0) -> np.ndarray:
    """The indices of enough images for `choose_for_training`, so that a large run's need not all be read.

    They are drawn with odds that rise with `information`. The very highest might all be frames of one scene.
    """
    weights = _weights(information)
    size = min(max(_CANDIDATES_EACH * count, _LEAST_CANDIDATES), len(weights))
    return np.random.default_rng(seed).choice(len(weights), size, replace=False, p=weights / weights.sum())


def choose_for_training(information: ArrayLike, descriptors: ArrayLike, count: int) -> np.ndarray:
    """The indices of `count` images, best first.

    Each has the largest product of its rank in `information` and its distance from those before it.

    Args:
        information: N scores, higher for an image that the model would learn more from.
        descriptors: N×D, close together for images that are alike.
        count: how many to choose.
    """
    weights, points = _weights(information), np.asarray(descriptors, float)
    chosen, distances = [int(weights.argmax())], np.full(len(weights), np.inf)
    while len(chosen) < min(count, len(weights)):
        distances = np.minimum(distances, np.linalg.norm(points - points[chosen[-1]], axis=1))
        distances[chosen[-1]] = -1
        chosen.append(int((weights * distances).argmax()))
    return np.array(chosen[:count], int)
