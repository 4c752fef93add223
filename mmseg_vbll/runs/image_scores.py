"""Image-level scores, for ranking. A higher score means more need of review, except for Dice."""

from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np
from scipy.stats import rankdata

#: What each score means, for the page.
MEANINGS = dict(
    expected_dice="The Dice that the model's own probabilities expect. Low is worse",
    dice="The Dice against the labels: the mean over the classes that occur, without the background",
    unfamiliar="Whether the image is more unusual than nearly all that were held out from training",
    unfamiliarity="The median of the unknown map",
    error_rate="The share of labelled pixels that are predicted wrongly",
    label_mistake="How strongly the model disagrees with one region of the mask, relative to the run",
    expected_error="The expected error rate: the mean of 1 − confidence",
    interior_doubt="The mean of 1 − confidence away from predicted boundaries",
    interior_novelty="The novelty away from predicted boundaries",
    class_doubt="The mean of 1 − confidence, with equal weight for each predicted class",
    relative_std="The standard deviation as a share of the depth",
    region_epistemic="Epistemic uncertainty without thin lines",
    no_data_share="The share of pixels with no data. Every other score leaves them out",
    pixels="The number of pixels that hold data",
    area_m2="Their area on the ground, in square metres",
)
#: Each ranking, and the scores whose ranks it averages. Scores that a run lacks are left out.
#: Where there is an expected Dice, `review_rank` follows that alone.
RANKINGS = dict(
    review_rank=("expected_error", "interior_novelty", "relative_std"),
    label_next_rank=("region_epistemic", "mean_novelty"),
    mistake_rank=("label_mistake",),
)
# Classes with a smaller share of the image are stray pixels, whose confidence is always low.
_MIN_CLASS_SHARE = 5e-4


def _line_kernel(values: np.ndarray) -> np.ndarray:
    """A square of a fiftieth of the image's side, and at least 5 pixels."""
    side = max(round(np.sqrt(values.size) / 50) | 1, 5)
    return np.ones((side, side), np.uint8)


def with_data(values: np.ndarray, valid: np.ndarray | None) -> np.ndarray:
    return values if valid is None else values[valid]


def without_thin_lines(values: np.ndarray) -> np.ndarray:
    """Morphological opening, which removes the thin lines along class boundaries."""
    kernel, holes = _line_kernel(values), np.isnan(values)
    if not holes.any():
        return cv2.morphologyEx(np.ascontiguousarray(values), cv2.MORPH_OPEN, kernel)
    # Pixels with no data have no more say than those beyond the image's edge.
    eroded = cv2.erode(np.where(holes, np.nanmax(values), values), kernel)
    return np.where(holes, values, cv2.dilate(np.where(holes, np.nanmin(values), eroded), kernel))


def class_uncertainties(labels: np.ndarray, confidence: np.ndarray) -> dict[int, tuple[float, float]]:
    """Each predicted class's share of the image, and its mean of 1 − confidence."""
    areas, sums = np.bincount(labels.ravel()), np.bincount(labels.ravel(), 1 - confidence.ravel())
    return {int(k): (float(areas[k] / labels.size), float(sums[k] / areas[k])) for k in areas.nonzero()[0]}


def _interior(labels: np.ndarray, valid: np.ndarray | None) -> np.ndarray:
    """Of the pixels with data, those away from every predicted boundary, or all if there are none."""
    kernel, labels = _line_kernel(labels), labels.astype(np.uint16)
    # The label for no data is above every class, so only the maximum needs it hidden.
    inside = with_data(
        cv2.dilate(labels if valid is None else labels * valid, kernel) == cv2.erode(labels, kernel), valid
    )
    return inside if inside.any() else ~inside


def region_scores(planes: Mapping[str, np.ndarray]) -> dict[str, float]:
    """The scores other than plain means, from the H×W maps, any `labels`, and any `valid`."""
    scores: dict[str, Any] = {}
    valid = planes.get("valid")
    known = {name: with_data(values, valid) for name, values in planes.items()}
    if "confidence" in planes:
        doubt = 1 - known["confidence"]
        classes = class_uncertainties(known["labels"], known["confidence"]).values()
        least = min(_MIN_CLASS_SHARE, max(share for share, _ in classes))
        inside = _interior(planes["labels"], valid)
        scores["expected_error"], scores["interior_doubt"] = doubt.mean(), doubt[inside].mean()
        scores["class_doubt"] = np.mean([value for share, value in classes if share >= least])
        scores |= dict(interior_novelty=known["novelty"][inside].mean()) if "novelty" in planes else {}
    if "unknown" in planes:
        scores["unfamiliarity"] = np.median(known["unknown"])
    if "depth" in planes:
        scores["relative_std"] = (np.hypot(known["aleatoric_std"], known["epistemic_std"]) / known["depth"]).mean()
    for name in planes.keys() & {"epistemic", "epistemic_std"}:
        scores["region_epistemic"] = with_data(without_thin_lines(planes[name]), valid).mean()
    return {name: float(value) for name, value in scores.items()}


def rankings(scores: Sequence[Mapping[str, float]]) -> dict[str, list[int]]:
    """Each image's place in each ranking, from 1. Ties keep the given order, and one with no scores is last."""
    places = {}
    for ranking, wanted in RANKINGS.items():
        columns = [
            [row.get(name, -np.inf) for row in scores] for name in wanted if any(name in row for row in scores)
        ]
        # Images that version 0.1.0 predicted have no expected Dice.
        complete = all("expected_dice" in row for row in scores if "expected_error" in row)
        if ranking == "review_rank" and complete and any("expected_dice" in row for row in scores):
            columns = [[-row.get("expected_dice", np.inf) for row in scores]]
        if columns:
            places[ranking] = rankdata(-rankdata(columns, axis=1).sum(0), "ordinal").astype(int).tolist()
    return places
