"""From a class's probability to a mask in which each connected region is one object."""

import math

import cv2
import numpy as np
from skimage import measure, segmentation
from skimage.morphology import local_maxima, reconstruction

from mmseg_vbll.objects.settings import Cleaning

# Two peaks of the distance from the edge are two objects if it falls by this share on the way between them.
_NECK = 0.1
# Blurring wears away a small or speckled region. This much more for each predicted pixel makes up for that.
_BONUS = 0.1
_NEIGHBOURS = np.ones((3, 3), np.uint8)


def _small_regions(mask: np.ndarray, most_pixels: float, connectivity: int) -> np.ndarray:
    """The pixels of the small regions that do not reach the array's edge, beyond which they may go on."""
    _, numbers, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8), connectivity=connectivity)
    is_small = stats[:, cv2.CC_STAT_AREA] <= most_pixels
    is_small[np.concatenate([[0], numbers[0], numbers[-1], numbers[:, 0], numbers[:, -1]])] = False
    return is_small.take(np.asarray(numbers, int)) if is_small.any() else np.zeros_like(mask)


def _cuts(depth: np.ndarray, region: np.ndarray) -> np.ndarray:
    """The lines of pixels that part a region at its necks. `depth` is the distance from its edge."""
    depth = depth * region
    levelled = reconstruction(depth * (1 - _NECK), depth)
    markers = measure.label(local_maxima(levelled) & region)
    parts = segmentation.watershed(-depth, markers, mask=region, connectivity=2).astype(np.float32)
    return region & (cv2.dilate(parts, _NEIGHBOURS) > parts)


def split_touching(mask: np.ndarray) -> np.ndarray:
    """The H×W mask with a gap of one pixel across each neck, by a watershed of the distance from its edge."""
    if mask.all():
        return mask
    depth = cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    depth, parted = cv2.GaussianBlur(depth, (0, 0), 1) * mask, mask.copy()
    count, numbers, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    # The watershed is slow, and most regions have a single peak.
    peaks = np.bincount(numbers[mask & (depth == cv2.dilate(depth, _NEIGHBOURS))], minlength=count)
    for number in np.flatnonzero(peaks > 1):
        left, top, width, height, _ = stats[number]
        box = np.s_[top : top + height, left : left + width]
        parted[box] &= ~_cuts(depth[box], numbers[box] == number)
    return parted


def clean(probability: np.ndarray, cleaning: Cleaning) -> np.ndarray:
    """The H×W mask of a class's objects. NaN is no data. Small objects may remain at the edge, or beside a cut."""
    has_data = ~np.isnan(probability)
    evidence = np.where(has_data, probability - 0.5, np.float32(0))
    evidence[evidence > 0] += _BONUS
    if cleaning.smoothing:
        side = 2 * math.ceil(3 * cleaning.smoothing) + 1
        evidence = cv2.GaussianBlur(evidence, (side, side), cleaning.smoothing)
    mask = evidence > 0
    mask = (mask | _small_regions(~mask, cleaning.fill_holes, 4)) & has_data
    mask &= ~_small_regions(mask, cleaning.least_size - 1, 8)
    return split_touching(mask) if cleaning.split else mask
