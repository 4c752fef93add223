"""One number for each image, to rank them by. Each rises with the need to look, except `mean_confidence`."""

from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np
from scipy.stats import rankdata

#: What each score means, for the page.
MEANINGS = dict(
    error_rate="The share of labelled pixels that are predicted wrongly",
    label_mistake="How strongly the model contradicts one region of the mask",
    expected_error="The share of pixels that the model expects to have wrong",
    region_doubt="The same without thin lines, so that boundaries do not count",
    class_doubt="The same with every predicted class counting alike, whatever its size",
    relative_std="The standard deviation as a share of the depth",
    region_epistemic="Epistemic uncertainty without thin lines",
)
#: Each ranking, and the scores whose ranks it averages, as far as a run has them.
RANKINGS = dict(
    review_rank=("expected_error", "relative_std"),
    label_next_rank=("region_epistemic", "mean_novelty"),
    mistake_rank=("label_mistake",),
)
# A class of fewer pixels than this share is a speck, and all doubt.
_SPECK = 5e-4


def without_thin_lines(values: np.ndarray) -> np.ndarray:
    """An opening, which removes all that is narrower than a fiftieth of the image, or than 5 pixels."""
    side = max(round(np.sqrt(values.size) / 50) | 1, 5)
    return cv2.morphologyEx(np.ascontiguousarray(values), cv2.MORPH_OPEN, np.ones((side, side), np.uint8))


def class_doubts(labels: np.ndarray, confidence: np.ndarray) -> dict[int, tuple[float, float]]:
    """Each predicted class's share of the image, and its mean of 1 − confidence."""
    areas, sums = np.bincount(labels.ravel()), np.bincount(labels.ravel(), 1 - confidence.ravel())
    return {int(k): (float(areas[k] / labels.size), float(sums[k] / areas[k])) for k in areas.nonzero()[0]}


def largest_region(evidence: np.ndarray) -> float:
    """The largest sum over a connected region, for each pixel of the image."""
    _, regions = cv2.connectedComponents((evidence > 0).astype(np.uint8))
    return float(np.bincount(regions.ravel(), evidence.ravel()).max() / evidence.size)


def region_scores(planes: Mapping[str, np.ndarray]) -> dict[str, float]:
    """The scores that look at where the values lie. `planes` has the maps, and any `labels` and `suspect`."""
    scores: dict[str, Any] = {}
    if "suspect" in planes:
        scores["label_mistake"] = largest_region(planes["suspect"])
    if "confidence" in planes:
        doubt, classes = 1 - planes["confidence"], class_doubts(planes["labels"], planes["confidence"]).values()
        least = min(_SPECK, max(share for share, _ in classes))
        scores["expected_error"], scores["region_doubt"] = doubt.mean(), without_thin_lines(doubt).mean()
        scores["class_doubt"] = np.mean([value for share, value in classes if share >= least])
    if "depth" in planes:
        scores["relative_std"] = (
            np.hypot(planes["aleatoric_std"], planes["epistemic_std"]) / planes["depth"]
        ).mean()
    for name in planes.keys() & {"epistemic", "epistemic_std"}:
        scores["region_epistemic"] = without_thin_lines(planes[name]).mean()
    return {name: float(value) for name, value in scores.items()}


def rankings(scores: Sequence[Mapping[str, float]]) -> dict[str, list[int]]:
    """Each image's place in each ranking, from 1. Ties keep the given order."""
    places = {}
    for ranking, wanted in RANKINGS.items():
        columns = [[row.get(name, 0) for row in scores] for name in wanted if any(name in row for row in scores)]
        if columns:
            places[ranking] = rankdata(-rankdata(columns, axis=1).sum(0), "ordinal").astype(int).tolist()
    return places
