"""One image's scores, and the record that a run keeps of them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import cv2
import numpy as np

from mmseg_vbll.decisions.quality import ClassSums, dice
from mmseg_vbll.evaluation.image_scores import class_uncertainties, region_scores, with_data, without_thin_lines
from mmseg_vbll.evaluation.label_mistakes import disagreements
from mmseg_vbll.maps import MAPS
from mmseg_vbll.models.samples import sampling_step
from mmseg_vbll.visualization.scales import image_limits
from mmseg_vbll.visualization.value_counts import count_values

# The page and the region scores take every n-th pixel of an image that is larger than this.
_VIEW_PIXELS, _VIEW_SIDE = 2**21, 8192


@dataclass(frozen=True)
class ImageRecord:
    """What a run keeps of a finished image. `records/` stores these fields by name.

    Attributes:
        name: its outputs' name.
        source: its file.
        size: its height and width.
        scores: its image-level scores, by name.
        classes: for each class that is predicted or in the mask, its index, share and mean of 1 − confidence.
        peaks: the colour scale limits that this image alone would have.
        disputes: its `disagreements` with the mask.
        stamp: changes with the input files.
        labels_checksum: of the label file as it was written.
        geotiff_checksum: of the labels' GeoTIFF.
        georeferenced: whether its labels and maps are GeoTIFFs too.
        version: the latest format version that its writer knew.
        class_dice: every class's expected Dice.
        counts: how its maps' values are distributed, for the page.
    """

    name: str
    source: str
    size: list[int]
    scores: dict[str, float]
    classes: list[list[float]]
    peaks: dict[str, float]
    disputes: list[list[float]] = field(default_factory=list)
    stamp: list[int] = field(default_factory=list)
    labels_checksum: int | None = None
    geotiff_checksum: int | None = None
    georeferenced: bool = False
    version: int = 1
    class_dice: list[float] = field(default_factory=list)
    counts: dict[str, Any] | None = None


def _view_step(size: Sequence[int]) -> int:
    return math.ceil(max(math.sqrt(math.prod(size) / _VIEW_PIXELS), max(size) / _VIEW_SIDE))


def view_picture(picture: np.ndarray | None, size: Sequence[int] | None = None) -> np.ndarray:
    """The picture as the page shows an image of this size, by default its own. None gives a grey one."""
    picture = np.full((1, 1, 3), 200, np.uint8) if picture is None else picture
    size = size or picture.shape[:2]
    height, width = (math.ceil(side / _view_step(size)) for side in size)
    return cv2.resize(picture, (width, height), interpolation=cv2.INTER_AREA)


class ImageResult:
    """Takes what `models.samples.arrays_of` gives, after `mark_no_data`.

    `planes` are the H×W arrays, subsampled for the page. They include `valid` if some pixels have no data.
    Expected Dice needs the `sampled_probs`. The `background` does not count towards an image's Dice.
    """

    def __init__(
        self,
        arrays: Mapping[str, np.ndarray],
        classes: int,
        valid: np.ndarray | None = None,
        sampled_probs: np.ndarray | None = None,
        background: int | None = None,
    ) -> None:
        self.maps = {name: values for name, values in arrays.items() if name in MAPS}
        self.size = next(iter(self.maps.values())).shape
        step = _view_step(self.size)
        self.planes = {name: values[::step, ::step] for name, values in arrays.items() if name != "probs"}
        self._valid, self._classes, self._background = valid, classes, background
        self._sampled_sums = None
        if sampled_probs is not None:
            labels = arrays["labels"][:: sampling_step(self.size), :: sampling_step(self.size)]
            self._sampled_sums = ClassSums.of(sampled_probs[:, labels < classes], labels[labels < classes])
        if valid is not None:
            self.planes["valid"] = valid[::step, ::step]
        self._measured: dict[str, float] = {}
        if "truth" not in arrays:
            return
        if (labelled := arrays["truth"] < classes).any():
            self._measured = dict(
                dice=dice(arrays["labels"], arrays["truth"], classes, background),
                error_rate=float(((arrays["truth"] != arrays["labels"]) & labelled).sum() / labelled.sum()),
            )
            # A thin line is only a boundary that was drawn slightly differently.
            self.planes["suspect"] = without_thin_lines(self.planes["suspect"].clip(0, 20))
        else:
            del self.planes["truth"], self.planes["suspect"]

    def _class_sums(self, sampled: ClassSums, rows: Sequence[Sequence[float]]) -> ClassSums:
        """The sampled pixels may miss a small object, so its area and confidence are taken from all."""
        predicted, overlap = np.zeros((2, self._classes))
        for index, share, doubt in (row for row in rows if row[1]):
            predicted[int(index)], overlap[int(index)] = share, share * (1 - doubt)
        return replace(sampled, predicted=predicted, overlap=overlap)

    def record(self, name: str, source: str) -> ImageRecord:
        scores = dict(self._measured)
        missing = {} if self._valid is None else dict(no_data_share=1 - float(self._valid.mean()))
        if "valid" in self.planes and not self.planes["valid"].any():
            return ImageRecord(name, source, list(self.size), scores | missing, [], {}, counts={})
        scores |= region_scores(self.planes)
        scores |= {
            f"mean_{key}": float(with_data(values, self._valid).mean()) for key, values in self.maps.items()
        }
        scores |= missing
        known = {key: with_data(values, self.planes.get("valid")) for key, values in self.planes.items()}
        classes, disputes = {}, []
        if "truth" in self.planes:
            classes = dict.fromkeys(np.unique(known["truth"]).tolist(), (0.0, 0.0))
            disputes = disagreements(self.planes)
        if "labels" in self.planes:
            classes |= class_uncertainties(known["labels"], known["confidence"])
        rows = [[index, *values] for index, values in sorted(classes.items())]
        more: dict[str, Any] = dict(counts=count_values(self.planes, self._classes))
        if self._sampled_sums:
            sums = self._class_sums(self._sampled_sums, rows)
            # Rounded as in scores.csv, so that `decide` and a rule see the same number.
            scores["expected_dice"] = round(sums.image_dice(self._background), 6)
            more["class_dice"] = sums.class_dice().round(6).tolist()
        return ImageRecord(name, source, list(self.size), scores, rows, image_limits(known), disputes, **more)
