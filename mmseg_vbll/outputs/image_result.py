"""One image's scores, and the record that a run keeps of them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import cv2
import numpy as np

from mmseg_vbll.evaluation.image_scores import class_uncertainties, region_scores, without_thin_lines
from mmseg_vbll.evaluation.label_mistakes import disagreements
from mmseg_vbll.maps import MAPS
from mmseg_vbll.visualization.scales import image_limits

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


def _view_step(size: Sequence[int]) -> int:
    return math.ceil(max(math.sqrt(math.prod(size) / _VIEW_PIXELS), max(size) / _VIEW_SIDE))


def view_picture(picture: np.ndarray | None, size: Sequence[int] | None = None) -> np.ndarray:
    """The picture as the page shows an image of this size, by default its own. None gives a grey one."""
    picture = np.full((1, 1, 3), 200, np.uint8) if picture is None else picture
    size = size or picture.shape[:2]
    height, width = (math.ceil(side / _view_step(size)) for side in size)
    return cv2.resize(picture, (width, height), interpolation=cv2.INTER_AREA)


class ImageResult:
    """Takes what `models.samples.arrays_of` gives. `planes` are the H×W arrays, subsampled for the page."""

    def __init__(self, arrays: Mapping[str, np.ndarray], classes: int) -> None:
        self.maps = {name: values for name, values in arrays.items() if name in MAPS}
        self.size = next(iter(self.maps.values())).shape
        step = _view_step(self.size)
        self.planes = {name: values[::step, ::step] for name, values in arrays.items() if name != "probs"}
        self._error_rate: float | None = None
        if "truth" not in arrays:
            return
        if (labelled := arrays["truth"] < classes).any():
            self._error_rate = float(((arrays["truth"] != arrays["labels"]) & labelled).sum() / labelled.sum())
            # A thin line is only a boundary that was drawn slightly differently.
            self.planes["suspect"] = without_thin_lines(self.planes["suspect"].clip(0, 20))
        else:
            del self.planes["truth"], self.planes["suspect"]

    def record(self, name: str, source: str) -> ImageRecord:
        scores = {} if self._error_rate is None else dict(error_rate=self._error_rate)
        scores |= region_scores(self.planes)
        scores |= {f"mean_{key}": float(values.mean()) for key, values in self.maps.items()}
        classes, disputes = {}, []
        if "truth" in self.planes:
            classes = dict.fromkeys(np.unique(self.planes["truth"]).tolist(), (0.0, 0.0))
            disputes = disagreements(self.planes)
        if "labels" in self.planes:
            classes |= class_uncertainties(self.planes["labels"], self.planes["confidence"])
        rows = [[index, *values] for index, values in sorted(classes.items())]
        return ImageRecord(name, source, list(self.size), scores, rows, image_limits(self.planes), disputes)
