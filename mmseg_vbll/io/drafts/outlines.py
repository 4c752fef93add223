"""Trace labels as polygons that give the same labels when they are filled."""

from collections.abc import Iterator

import cv2
import numpy as np
from scipy import ndimage

from mmseg_vbll.io.masks import count_values


def _regions(labels: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
    """The area with its holes, the label and the outer contour of each connected region."""
    for label in count_values(labels)[0].tolist():
        # Joined by sides only. Two regions could cross at a corner, and then neither would lie within the other.
        numbered, _ = ndimage.label(labels == label)
        for number, (rows, columns) in enumerate(ndimage.find_objects(numbered), 1):
            region = (numbered[rows, columns] == number).view(np.uint8)
            (contour,), _ = cv2.findContours(region, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
            area = np.count_nonzero(cv2.fillPoly(region, [contour], 1))
            yield int(area), label, contour.reshape(-1, 2) + np.array([columns.start, rows.start], np.int32)


def outlines(labels: np.ndarray, background: int | None) -> Iterator[tuple[int, np.ndarray]]:
    """Each region's label, and its outermost pixels' corners as N×2 x and y, largest first.

    A polygon has no holes: what lies in a hole is a later and smaller polygon. So the `background` has polygons
    only within other regions.
    """
    covered = np.zeros(labels.shape, np.uint8)
    for _, label, points in sorted(_regions(labels), key=lambda region: -region[0]):
        if label != background or covered[points[0, 1], points[0, 0]]:
            cv2.fillPoly(covered, [points], 1)
            yield label, points
