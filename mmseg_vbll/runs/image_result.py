"""Add up the blocks of one image's prediction, and score the image."""

import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np

from mmseg_vbll.decisions.quality import ClassSums, dice
from mmseg_vbll.maps import MAPS
from mmseg_vbll.runs.block import Block
from mmseg_vbll.runs.drawing import image_limits
from mmseg_vbll.runs.image_files import ImageRecord
from mmseg_vbll.runs.value_counts import count_values

# The page and the region scores take every n-th pixel of an image that is larger than this.
_VIEW_PIXELS, _VIEW_SIDE = 2**21, 8192
# Classes with a smaller share of the image are stray pixels, whose confidence is always low.
_MIN_CLASS_SHARE = 5e-4


def view_step(size: Sequence[int]) -> int:
    """The page shows every n-th row and column of an image of this size."""
    return math.ceil(max(math.sqrt(math.prod(size) / _VIEW_PIXELS), max(size) / _VIEW_SIDE))


def view_picture(picture: np.ndarray | None, size: Sequence[int] | None = None) -> np.ndarray:
    """The picture as the page shows an image of this size, by default its own. None gives a grey one."""
    picture = np.full((1, 1, 3), 200, np.uint8) if picture is None else picture
    size = size or picture.shape[:2]
    height, width = (math.ceil(side / view_step(size)) for side in size)
    return cv2.resize(picture, (width, height), interpolation=cv2.INTER_AREA)


def _line_kernel(values: np.ndarray) -> np.ndarray:
    """A square of a fiftieth of the image's side, and at least 5 pixels."""
    side = max(round(np.sqrt(values.size) / 50) | 1, 5)
    return np.ones((side, side), np.uint8)


def _with_data(values: np.ndarray, valid: np.ndarray | None) -> np.ndarray:
    return values if valid is None else values[valid]


def _without_thin_lines(values: np.ndarray) -> np.ndarray:
    """Morphological opening, which removes the thin lines along class boundaries."""
    kernel, holes = _line_kernel(values), np.isnan(values)
    if not holes.any():
        return cv2.morphologyEx(np.ascontiguousarray(values), cv2.MORPH_OPEN, kernel)
    # Pixels with no data have no more say than those beyond the image's edge.
    eroded = cv2.erode(np.where(holes, np.nanmax(values), values), kernel)
    return np.where(holes, values, cv2.dilate(np.where(holes, np.nanmin(values), eroded), kernel))


def _interior(labels: np.ndarray, valid: np.ndarray | None) -> np.ndarray:
    """Of the pixels with data, those away from every predicted boundary, or all if there are none."""
    kernel, labels = _line_kernel(labels), labels.astype(np.uint16)
    # The label for no data is above every class, so only the maximum needs it hidden.
    inside = _with_data(
        cv2.dilate(labels if valid is None else labels * valid, kernel) == cv2.erode(labels, kernel), valid
    )
    return inside if inside.any() else ~inside


def region_scores(planes: Mapping[str, np.ndarray]) -> dict[str, float]:
    """The scores other than plain means, from the H×W maps, any `labels`, and any `valid`."""
    scores: dict[str, Any] = {}
    valid = planes.get("valid")
    known = {name: _with_data(values, valid) for name, values in planes.items()}
    if "confidence" in planes:
        doubt = 1 - known["confidence"]
        areas = np.bincount(known["labels"].ravel())
        shares, doubts = areas / doubt.size, np.bincount(known["labels"].ravel(), doubt.ravel())
        counted = shares >= min(_MIN_CLASS_SHARE, shares.max())
        inside = _interior(planes["labels"], valid)
        scores["expected_error"], scores["interior_doubt"] = doubt.mean(), doubt[inside].mean()
        scores["class_doubt"] = np.mean(doubts[counted] / areas[counted])
        if "novelty" in planes:
            scores["interior_novelty"] = known["novelty"][inside].mean()
    if "unknown" in planes:
        scores["unfamiliarity"] = np.median(known["unknown"])
    if "depth" in planes:
        scores["relative_std"] = (np.hypot(known["aleatoric_std"], known["epistemic_std"]) / known["depth"]).mean()
    for name in planes.keys() & {"epistemic", "epistemic_std"}:
        scores["region_epistemic"] = _with_data(_without_thin_lines(planes[name]), valid).mean()
    return {name: float(value) for name, value in scores.items()}


def disagreements(planes: Mapping[str, np.ndarray]) -> list[list[float]]:
    """Rows of (labelled class, predicted class, strength of their strongest connected region).

    A region's strength is its mean log odds times the root of its share of the image, as a z-score grows.
    """
    evidence, truth, labels = planes["suspect"], planes["truth"], planes["labels"]
    pixels = np.count_nonzero(planes["valid"]) if "valid" in planes else evidence.size
    strongest: dict[tuple[int, int], float] = {}
    for labelled in np.unique(truth[evidence > 0]).tolist():
        inside = (evidence > 0) & (truth == labelled)
        regions = cv2.connectedComponents(inside.astype(np.uint8))[1][inside] - 1
        strengths = np.bincount(regions, evidence[inside]) / np.sqrt(np.bincount(regions) * pixels)
        for region in np.argsort(-strengths)[:3]:
            predicted = int(np.bincount(labels[inside][regions == region]).argmax())
            strongest.setdefault((labelled, predicted), float(strengths[region]))
    return [[*pair, strength] for pair, strength in strongest.items()]


class ImageResult:
    """Adds up an image's blocks, after `mark_no_data`. The `background` does not count towards its Dice.

    Attributes:
        pixels: how many hold data.
    """

    def __init__(self, size: tuple[int, int], classes: int, background: int | None = None) -> None:
        self.size, self._classes, self._background = size, classes, background
        self.pixels = 0
        self._planes: dict[str, np.ndarray] = {}
        self._map_sums: Counter[str] = Counter()
        # Each class's area, and its sum of 1 − confidence.
        self._areas, self._doubts = np.zeros((2, classes))
        # The sums over each block's sampled probabilities, with the number of pixels that they stand for.
        self._sampled: list[tuple[ClassSums, int]] = []
        # For each block, 2×P: the labels and the truth of its labelled pixels.
        self._labelled: list[np.ndarray] = []

    @classmethod
    def of(cls, arrays: Mapping[str, np.ndarray], classes: int) -> "ImageResult":
        """The result for a whole image."""
        result = cls(arrays["total"].shape, classes)
        result.add(Block(arrays))
        return result

    def add(self, block: Block) -> None:
        arrays = {name: values for name, values in block.arrays.items() if name != "probs"}
        self._add_to_planes(
            arrays | ({} if block.valid is None else dict(valid=block.valid)), block.top, block.left
        )
        known = {name: _with_data(values, block.valid).ravel() for name, values in arrays.items()}
        self.pixels += len(next(iter(known.values())))
        self._map_sums.update({name: float(values.sum()) for name, values in known.items() if name in MAPS})
        if "labels" in known:
            labels = known["labels"].astype(np.intp)
            self._areas += np.bincount(labels, minlength=self._classes)
            self._doubts += np.bincount(labels, 1 - known["confidence"], self._classes)
        if block.sampled_probs is not None:
            at = block.sampled_at
            labels = arrays["labels"][at]
            inside = labels < self._classes
            # Indexing with `inside` would put the classes last in memory, which is slower to sum.
            probs = block.sampled_probs.reshape(self._classes, -1).compress(inside.ravel(), axis=1)
            sums = ClassSums.of(probs, labels[inside])
            self._sampled.append((sums, int(np.count_nonzero(inside)) * at[0].step * at[1].step))
        if "truth" in known and (labelled := known["truth"] < self._classes).any():
            pairs = [known[name].astype(np.uint16)[labelled] for name in ("labels", "truth")]
            self._labelled.append(np.stack(pairs))

    def _add_to_planes(self, arrays: Mapping[str, np.ndarray], top: int, left: int) -> None:
        step = view_step(self.size)
        rows, columns = (slice(math.ceil(start / step), None) for start in (top, left))
        for name, values in arrays.items():
            if values.shape == self.size:
                self._planes[name] = np.ascontiguousarray(values[::step, ::step])
                continue
            if name not in self._planes:
                # Blocks that lack `valid` leave it true. Only those with no data have labels beyond 16 bits.
                kind = np.int32 if values.dtype.kind in "iu" else values.dtype
                self._planes[name] = np.ones([math.ceil(side / step) for side in self.size], kind)
            values = values[-top % step :: step, -left % step :: step]
            self._planes[name][rows, columns][: values.shape[0], : values.shape[1]] = values

    @functools.cached_property
    def planes(self) -> dict[str, np.ndarray]:
        """The finished H×W arrays, subsampled for the page. They include `valid` if some pixels have no data."""
        if not self._labelled:
            return {name: values for name, values in self._planes.items() if name not in ("truth", "suspect")}
        # A thin line is only a boundary that was drawn slightly differently.
        return self._planes | dict(suspect=_without_thin_lines(self._planes["suspect"].clip(0, 20)))

    def _scores_against_mask(self) -> dict[str, float]:
        if not self._labelled:
            return {}
        labels, truth = np.concatenate(self._labelled, axis=1)
        return dict(
            dice=dice(labels, truth, self._classes, self._background), error_rate=float((labels != truth).mean())
        )

    def _class_sums(self) -> ClassSums:
        """The sampled pixels may miss a small object, so its area and confidence are taken from all."""
        missed = sum(sums.missed * weight for sums, weight in self._sampled)
        return ClassSums(
            predicted=self._areas / self.pixels,
            overlap=(self._areas - self._doubts) / self.pixels,
            missed=np.divide(missed, max(sum(weight for _, weight in self._sampled), 1)),
            peak=np.max([sums.peak for sums, _ in self._sampled], axis=0),
        )

    def record(self, name: str, source: str, absent: Sequence[float] | float = 0.5) -> ImageRecord:
        """The image's scores. `absent` is each class's prior probability of not occurring."""
        scores, planes = self._scores_against_mask(), self.planes
        missing = dict(no_data_share=1 - self.pixels / math.prod(self.size)) if "valid" in planes else {}
        if "valid" in planes and not planes["valid"].any():
            return ImageRecord(name, source, list(self.size), scores | missing, [], {}, counts={})
        scores |= region_scores(planes)
        scores |= {f"mean_{key}": total / self.pixels for key, total in self._map_sums.items()} | missing
        known = {key: _with_data(values, planes.get("valid")) for key, values in planes.items()}
        present, disputes = set(np.flatnonzero(self._areas).tolist()), []
        if "truth" in planes:
            present |= set(np.unique(known["truth"]).tolist())
            disputes = disagreements(planes)
        # Void, which follows the classes, has a row too.
        areas, doubts = (np.append(sums, 0).tolist() for sums in (self._areas, self._doubts))
        rows = [
            [index, areas[index] / self.pixels, doubts[index] / (areas[index] or 1)] for index in sorted(present)
        ]
        class_dice = missed = np.zeros(0)
        if self._sampled:
            sums = self._class_sums()
            (expected, class_dice), missed = sums.dice(self._background, absent), sums.missed
            # Rounded as in scores.csv, so that a threshold divides the images as the table shows.
            scores["expected_dice"] = round(expected, 6)
        return ImageRecord(
            name,
            source,
            list(self.size),
            scores,
            rows,
            image_limits(known),
            disputes,
            class_dice=class_dice.round(6).tolist(),
            counts=count_values(planes, self._classes),
            class_missed=missed.round(6).tolist(),
        )
