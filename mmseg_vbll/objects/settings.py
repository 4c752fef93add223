"""How each class's objects are cleaned: learned from labelled masks, and kept in the checkpoint."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import cv2
import numpy as np

from mmseg_vbll.errors import CheckpointError, ConfigError, format_list
from mmseg_vbll.io.annotations.class_names import name_key

#: The key of a checkpoint's `meta` that holds what `learn_cleaning` returns.
OBJECTS_KEY = "vbll_objects"
#: The name of objects of no known class. Their label is the number of classes.
UNKNOWN = "unknown"
#: A labelled region or hole with fewer pixels is a slip of the brush.
STRAY_PIXELS = 5
_VERSION = 1
_MOST_CLASSES, _MOST_SMOOTHING = 255, 64
# Smoothing is this share of a thin region's thickness, and the least size this share of a small one's area.
_SMOOTHING_SHARE, _SIZE_SHARE = 0.1, 0.15
# A class is split if this share of its regions is compact, and an image that has any has this many on average.
_COMPACT_SHARE, _LEAST_PER_IMAGE = 0.7, 2
# The smallest predicted regions, up to this share of a class's area, are noise.
_NOISE_SHARE = 0.05


@dataclass(frozen=True)
class Cleaning:
    """The settings of one class. The defaults serve where nothing was learned.

    Attributes:
        smoothing: the standard deviation, in pixels, of the Gaussian that blurs the class's probability.
        least_size: an object with fewer pixels is dropped.
        fill_holes: a hole of up to this many pixels is filled.
        split: whether touching objects are cut apart at their necks.
    """

    smoothing: float = 1.0
    least_size: int = 20
    fill_holes: int = 20
    split: bool = False

    def __post_init__(self) -> None:
        if not (self.smoothing >= 0 and 0 <= self.least_size < math.inf and 0 <= self.fill_holes < math.inf):
            raise ConfigError("--smoothing, --least-size and --fill-holes are in pixels. Give numbers from 0.")
        if self.smoothing > _MOST_SMOOTHING:
            raise ConfigError(f"--smoothing is {self.smoothing:g}. Give up to {_MOST_SMOOTHING} pixels.")

    def zoomed(self, zoom: float) -> "Cleaning":
        """For an image in which things are `zoom` times as wide as in training."""
        sizes = round(self.least_size * zoom**2), round(self.fill_holes * zoom**2)
        return Cleaning(min(self.smoothing * zoom, _MOST_SMOOTHING), *sizes, self.split)

    def __str__(self) -> str:
        flags = f"--smoothing {self.smoothing:.2g} --least-size {self.least_size} --fill-holes {self.fill_holes}"
        return flags + (" --split" if self.split else " --no-split")


def _regions(mask: np.ndarray) -> tuple[list[tuple[float, float, bool]], list[float]]:
    """Each region's area, thickness and whether it is compact, and each hole's area."""
    contours, hierarchy = cv2.findContours(mask.view(np.uint8), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    parents = hierarchy[0, :, 3].astype(int)
    enclosed = np.array([cv2.contourArea(contour) for contour in contours])
    lengths = np.array([cv2.arcLength(contour, True) for contour in contours])
    # A contour runs through the centres of the region's outermost pixels, and so leaves out half of each.
    areas, is_hole = enclosed + np.where(parents < 0, lengths, -lengths) / 2 + 1, parents >= 0
    np.subtract.at(areas, parents[is_hole], areas[is_hole])
    np.add.at(lengths, parents[is_hole], lengths[is_hole])
    regions = []
    for index in np.flatnonzero(~is_hole & (areas >= STRAY_PIXELS)).tolist():
        hull, radius = cv2.contourArea(cv2.convexHull(contours[index])), cv2.minEnclosingCircle(contours[index])[1]
        is_compact = enclosed[index] >= 0.85 * hull and areas[index] >= math.pi * radius**2 / 3
        regions.append((areas[index], 2 * areas[index] / (lengths[index] + math.pi), is_compact))
    return regions, areas[is_hole & (areas >= STRAY_PIXELS)].tolist()


def _low_value(values: np.ndarray, weights: np.ndarray, share: float) -> float:
    """The weighted quantile, which passes over specks. The median caps it, lest one lake outweigh all ponds."""
    order = np.argsort(values)
    quantile = values[order][np.searchsorted(np.cumsum(weights[order]), share * weights.sum())]
    return float(min(quantile, np.median(values)))


def _cleaning_for(regions: np.ndarray, holes: Sequence[float], images: int, predicted: bool) -> Cleaning:
    if predicted:
        regions, holes = regions[np.argsort(regions[:, 0])], []
        regions = regions[np.cumsum(regions[:, 0]) > _NOISE_SHARE * regions[:, 0].sum()]
    (areas, thicknesses, compact), weights = regions.T, np.sqrt(regions[:, 0])
    small = _low_value(areas, weights, 0.05)
    split = bool(compact.mean() >= _COMPACT_SHARE and len(regions) >= _LEAST_PER_IMAGE * images)
    # Compact objects are alike in size, and splitting leaves slivers. It also needs the gaps that they enclose.
    least_size, largest_filled = (small / 3, small / 3) if split else (small * _SIZE_SHARE, small)
    if len(holes) > len(regions) / 10:
        largest_filled = min(largest_filled, float(np.quantile(holes, 0.1)) / 3)
    smoothing = min(round(_SMOOTHING_SHARE * _low_value(thicknesses, weights, 0.1), 2), _MOST_SMOOTHING)
    return Cleaning(smoothing, max(round(least_size), STRAY_PIXELS), round(largest_filled), split)


def learn_cleaning(label_maps: Iterable[np.ndarray], classes: int, predicted: bool = False) -> dict[str, Any]:
    """The settings that would keep the objects of these H×W masks, as plain data for `meta[OBJECTS_KEY]`.

    Where there are no whole masks, give the model's `predicted` labels. Their specks and holes are passed over.
    """
    regions: list[list[Any]] = [[] for _ in range(classes)]
    holes: list[list[float]] = [[] for _ in range(classes)]
    images = np.zeros(classes, int)
    for labels in label_maps:
        for label in np.flatnonzero(np.bincount(labels.ravel())[:classes]):
            its_regions, its_holes = _regions(labels == label)
            regions[label] += its_regions
            holes[label] += its_holes
            images[label] += bool(its_regions)
    learned = {
        label: asdict(_cleaning_for(np.array(regions[label]), holes[label], images[label], predicted))
        for label in range(classes)
        if regions[label]
    }
    return dict(version=_VERSION, classes=learned)


def learned_cleaning(record: Mapping[str, Any]) -> dict[int, Cleaning]:
    """Read what `learn_cleaning` returned. A class that the masks lacked is left out."""
    if record["version"] > _VERSION:
        raise CheckpointError("The checkpoint is from a newer mmseg-vbll. Upgrade mmseg-vbll.")
    return {label: Cleaning(**settings) for label, settings in record["classes"].items()}


def object_labels(wanted: Sequence[str], classes: Sequence[str], background: int | None) -> list[int]:
    """The labels of the `wanted` classes, in order. With none, they are all but the background."""
    names = [*classes, UNKNOWN]
    by_name = {name_key(name): label for label, name in reversed(list(enumerate(names)))}
    by_name |= {name: label for label, name in enumerate(classes)}
    if strangers := [name for name in wanted if name not in by_name and name_key(name) not in by_name]:
        raise ConfigError(f"--objects names {format_list(strangers)}. Choose from {', '.join(names)}.")
    labels = {by_name[name if name in by_name else name_key(name)] for name in wanted}
    if not 0 < len(labels := labels or {*range(len(classes))} - {background}) <= _MOST_CLASSES:
        raise ConfigError(f"--objects takes 1 to {_MOST_CLASSES} classes. Name those that you need.")
    return sorted(labels)


@dataclass(frozen=True)
class ObjectSpec:
    """Which objects to find.

    Attributes:
        classes: all the model's classes.
        learned: the settings of each wanted label, in the training images' pixels.
        given: the fields of Cleaning that the user has set for all, in each image's own pixels.
    """

    classes: Sequence[str]
    learned: Mapping[int, Cleaning]
    given: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        Cleaning(**self.given)

    @property
    def names(self) -> dict[int, str]:
        """The name of each wanted label."""
        return {label: [*self.classes, UNKNOWN][label] for label in self.learned}

    @property
    def unknown(self) -> int:
        return len(self.classes)

    def cleaning(self, label: int, zoom: float = 1) -> Cleaning:
        return replace(self.learned[label].zoomed(zoom), **self.given)

    def as_stored(self) -> dict[str, Any]:
        """The entry `objects` of run.json."""
        classes = [dict(label=label, **asdict(cleaning)) for label, cleaning in self.learned.items()]
        return dict(version=_VERSION, classes=classes, given=dict(self.given))

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any], classes: Sequence[str]) -> "ObjectSpec":
        entries = [dict(entry) for entry in stored["classes"]]
        learned = {entry.pop("label"): entry for entry in entries}
        return cls(classes, learned_cleaning(dict(stored, classes=learned)), stored["given"])
