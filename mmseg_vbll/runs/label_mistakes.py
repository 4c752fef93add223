"""Rank masks by probable label mistakes: regions where the model disagrees unusually strongly."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import cv2
import numpy as np

# The baseline for a pair of classes is this quantile of its strength over the images, plus the floor.
_QUANTILE, _FLOOR = 0.9, 0.1


def disagreements(planes: Mapping[str, np.ndarray]) -> list[list[float]]:
    """Rows of (labelled class, predicted class, strength of their strongest connected region).

    A region's strength is its mean log odds times the root of its share of the image, as a z-score grows.
    """
    evidence, truth, labels = planes["suspect"], planes["truth"], planes["labels"]
    pixels = np.count_nonzero(planes["valid"]) if "valid" in planes else evidence.size
    strongest: dict[tuple[int, int], float] = {}
    for own in np.unique(truth[evidence > 0]).tolist():
        inside = (evidence > 0) & (truth == own)
        regions = cv2.connectedComponents(inside.astype(np.uint8))[1][inside] - 1
        strengths = np.bincount(regions, evidence[inside]) / np.sqrt(np.bincount(regions) * pixels)
        for region in np.argsort(-strengths)[:3]:
            other = int(np.bincount(labels[inside][regions == region]).argmax())
            strongest.setdefault((own, other), float(strengths[region]))
    return [[*pair, strength] for pair, strength in strongest.items()]


def mistake_scores(images: Sequence[Sequence[Sequence[float]]]) -> list[float]:
    """Each image's strongest disagreement, divided by the baseline for that pair of classes.

    A model that confuses fences with buildings does so in many images, while a label mistake occurs once.
    """
    by_pair: dict[tuple[float, float], np.ndarray] = defaultdict(lambda: np.zeros(len(images)))
    for index, found in enumerate(images):
        for own, other, strength in found:
            by_pair[own, other][index] = strength
    scores = np.zeros(len(images))
    for strengths in by_pair.values():
        scores = np.maximum(scores, strengths / (_FLOOR + np.quantile(strengths, _QUANTILE, method="lower")))
    return scores.tolist()
