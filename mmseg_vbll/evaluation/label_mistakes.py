"""Which masks are probably wrong: those that the model contradicts in a way that it seldom does."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import cv2
import numpy as np

# The share of a run's images whose disputes count as usual, and the least that is assumed usual.
_USUAL, _FLOOR = 0.9, 0.1


def disputes(planes: Mapping[str, np.ndarray]) -> list[list[float]]:
    """For each class of the mask and each predicted in its place: the two, and their strongest region.

    A region's strength is its mean log odds times the root of its share of the image, as a z-score grows.
    """
    evidence, truth, labels = planes["suspect"], planes["truth"], planes["labels"]
    strongest: dict[tuple[int, int], float] = {}
    for own in np.unique(truth[evidence > 0]).tolist():
        inside = (evidence > 0) & (truth == own)
        regions = cv2.connectedComponents(inside.astype(np.uint8))[1][inside] - 1
        strengths = np.bincount(regions, evidence[inside]) / np.sqrt(np.bincount(regions) * evidence.size)
        for region in np.argsort(-strengths)[:3]:
            other = int(np.bincount(labels[inside][regions == region]).argmax())
            strongest.setdefault((own, other), float(strengths[region]))
    return [[*pair, strength] for pair, strength in strongest.items()]


def mistake_scores(images: Sequence[Sequence[Sequence[float]]]) -> list[float]:
    """Each image's strongest dispute, as a multiple of what is usual for those two classes in these images.

    A model that takes fences for buildings does so all through a run, and a slip in a mask happens once.
    """
    by_pair: dict[tuple[float, float], np.ndarray] = defaultdict(lambda: np.zeros(len(images)))
    for index, found in enumerate(images):
        for own, other, strength in found:
            by_pair[own, other][index] = strength
    scores = np.zeros(len(images))
    for strengths in by_pair.values():
        scores = np.maximum(scores, strengths / (_FLOOR + np.quantile(strengths, _USUAL, method="lower")))
    return scores.tolist()
