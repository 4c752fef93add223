"""One image's scores, and the record that a run keeps of them."""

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
from mmseg_vbll.runs.colour_scales import image_limits
from mmseg_vbll.runs.image_files import ImageRecord
from mmseg_vbll.runs.image_scores import region_scores, with_data, without_thin_lines
from mmseg_vbll.runs.label_mistakes import disagreements
from mmseg_vbll.runs.value_counts import count_values

# The page and the region scores take every n-th pixel of an image that is larger than this.
_VIEW_PIXELS, _VIEW_SIDE = 2**21, 8192


def view_step(size: Sequence[int]) -> int:
    """The page shows every n-th row and column of an image of this size."""
    return math.ceil(max(math.sqrt(math.prod(size) / _VIEW_PIXELS), max(size) / _VIEW_SIDE))


def view_picture(picture: np.ndarray | None, size: Sequence[int] | None = None) -> np.ndarray:
    """The picture as the page shows an image of this size, by default its own. None gives a grey one."""
    picture = np.full((1, 1, 3), 200, np.uint8) if picture is None else picture
    size = size or picture.shape[:2]
    height, width = (math.ceil(side / view_step(size)) for side in size)
    return cv2.resize(picture, (width, height), interpolation=cv2.INTER_AREA)


class ImageResult:
    """Adds up an image's parts, after `mark_no_data`. The `background` does not count towards its Dice.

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
        # With the number of pixels that each stands for.
        self._sampled: list[tuple[ClassSums, int]] = []
        # The labels and the truth, where there is one.
        self._labelled: list[np.ndarray] = []

    @classmethod
    def of(cls, arrays: Mapping[str, np.ndarray], classes: int) -> "ImageResult":
        result = cls(arrays["total"].shape, classes)
        result.add(Block(arrays))
        return result

    def add(self, part: Block) -> None:
        arrays = {name: values for name, values in part.arrays.items() if name != "probs"}
        self._add_to_planes(arrays | ({} if part.valid is None else dict(valid=part.valid)), part.top, part.left)
        known = {name: with_data(values, part.valid).ravel() for name, values in arrays.items()}
        self.pixels += len(next(iter(known.values())))
        self._map_sums.update({name: float(values.sum()) for name, values in known.items() if name in MAPS})
        if "labels" in known:
            labels = known["labels"].astype(np.intp)
            self._areas += np.bincount(labels, minlength=self._classes)
            self._doubts += np.bincount(labels, 1 - known["confidence"], self._classes)
        if part.sampled_probs is not None:
            at = part.sampled_at
            labels = arrays["labels"][at]
            inside = labels < self._classes
            # Indexing with `inside` would put the classes last in memory, which is slower to sum.
            probs = part.sampled_probs.reshape(self._classes, -1).compress(inside.ravel(), axis=1)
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
                # Parts that lack `valid` leave it true. Only those with no data have labels beyond 16 bits.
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
        return self._planes | dict(suspect=without_thin_lines(self._planes["suspect"].clip(0, 20)))

    def _measured(self) -> dict[str, float]:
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
        """`absent` is each class's prior probability of not occurring."""
        scores, planes = self._measured(), self.planes
        missing = dict(no_data_share=1 - self.pixels / math.prod(self.size)) if "valid" in planes else {}
        if "valid" in planes and not planes["valid"].any():
            return ImageRecord(name, source, list(self.size), scores | missing, [], {}, counts={})
        scores |= region_scores(planes)
        scores |= {f"mean_{key}": total / self.pixels for key, total in self._map_sums.items()} | missing
        known = {key: with_data(values, planes.get("valid")) for key, values in planes.items()}
        present, disputes = set(np.flatnonzero(self._areas).tolist()), []
        if "truth" in planes:
            present |= set(np.unique(known["truth"]).tolist())
            disputes = disagreements(planes)
        # Void, which follows the classes, has a row too.
        areas, doubts = (np.append(sums, 0).tolist() for sums in (self._areas, self._doubts))
        rows = [
            [index, areas[index] / self.pixels, doubts[index] / (areas[index] or 1)] for index in sorted(present)
        ]
        more: dict[str, Any] = dict(counts=count_values(planes, self._classes))
        if self._sampled:
            expected, of_classes = self._class_sums().dice(self._background, absent)
            # Rounded as in scores.csv, so that a threshold divides the images as the table shows.
            scores["expected_dice"] = round(expected, 6)
            more["class_dice"] = of_classes.round(6).tolist()
        return ImageRecord(name, source, list(self.size), scores, rows, image_limits(known), disputes, **more)
