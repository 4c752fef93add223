"""Each pixel's probability of belonging to an object, from the labels and maps that every prediction has."""

import math
from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np
from scipy.special import expit

# An unknown object's pixels exceed the first value of `unknown`, and the image's median by the second.
_LEAST_UNKNOWN, _ABOVE_MEDIAN = 3, 2
# A higher median means that the object itself fills most of the image.
_MOST_MEDIAN = 4
# The map spreads beyond an object, whose edge lies this far from the median to the peak within this many pixels.
_EDGE_SHARE, _PEAK_REACH = 0.7, 30
_MEDIAN_SIDE = 512


class Probabilities:
    """Reads parts of one image's `planes`: its H×W `labels`, `confidence` and any `unknown`, by name.

    A plane need only have a `shape` and take slices. The maps are NaN where there is no data.
    """

    def __init__(self, planes: Mapping[str, Any], classes: int) -> None:
        self._planes, self._classes, self.size = planes, classes, planes["labels"].shape
        if "unknown" in planes:
            step = math.ceil(max(self.size) / _MEDIAN_SIDE)
            sample = planes["unknown"][::step, ::step]
            sample = sample[~np.isnan(sample)]
            self._median = min(float(np.median(sample)), _MOST_MEDIAN) if sample.size else 0

    def labels(self, box: tuple[slice, slice]) -> np.ndarray:
        return self._planes["labels"][box]

    def of(self, label: int, box: tuple[slice, slice]) -> np.ndarray:
        """h×w values, above a half where the label is predicted. They are exact if there are two classes."""
        if label == self._classes:
            return self._of_unknown(box)
        lead = (self._planes["confidence"][box] - 1 / self._classes) / (1 - 1 / self._classes)
        # A model that keeps another's labels may give its label less than an even share.
        half = np.maximum(lead / 2, 1e-4)
        return 0.5 + np.where(self.labels(box) == label, half, -half)

    def _of_unknown(self, box: tuple[slice, slice]) -> np.ndarray:
        values, side = self._planes["unknown"][box], 2 * (_PEAK_REACH // (box[0].step or 1)) + 1
        peaks = cv2.dilate(np.nan_to_num(values), np.ones((side, side), np.uint8))
        least = max(_LEAST_UNKNOWN, self._median + _ABOVE_MEDIAN)
        return expit(2 * (values - np.maximum(self._median + _EDGE_SHARE * (peaks - self._median), least)))
