"""How likely an object is to be real, from the probabilities in and around it."""

import math

import cv2
import numpy as np
import shapely
from scipy.special import expit, logit

from mmseg_vbll.objects.probability import Probabilities

# An object's surroundings reach this share of the root of its area, and are sampled at about this many points.
_REACH, _MOST_POINTS = 0.35, 2**13
# Logistic regression on eight classes of four data sets, as `compare_objects.py --only weights` does.
_WEIGHTS, _BIAS = np.array([1.3, 2.6, 0.7]), -7.4
# Beyond about 1,100 pixels, a larger object is no more likely to be real.
_MOST_LOG_SIZE = 7


def evidence(region: shapely.Polygon, label: int, probabilities: Probabilities, zoom: float) -> np.ndarray:
    """The log odds of its mean probability and of its expected IoU, and the log of its size in training pixels."""
    reach, (left, top, right, bottom) = max(round(_REACH * math.sqrt(region.area)), 2), map(int, region.bounds)
    step = math.ceil(math.sqrt((right - left + 2 * reach) * (bottom - top + 2 * reach) / _MOST_POINTS))
    rows, columns = (
        slice(max(start - reach, 0), min(stop + reach, length), step)
        for start, stop, length in zip((top, left), (bottom, right), probabilities.size, strict=True)
    )
    values = np.nan_to_num(probabilities.of(label, (rows, columns)))
    inside = shapely.contains_xy(region, np.r_[columns] + 0.5, np.r_[rows][:, None] + 0.5)
    if not inside.any():
        # The points have missed a long, thin object.
        inside = values == values.max()
    distances = cv2.distanceTransform((~inside).view(np.uint8), cv2.DIST_L2, 3) * step
    overlap, outside = values[inside].sum(), values[~inside & (distances <= reach)].sum()
    shares = np.clip([overlap / inside.sum(), overlap / (inside.sum() + outside)], 0.01, 0.995)
    return np.array([*logit(shares), min(math.log(region.area / zoom**2), _MOST_LOG_SIZE)])


def confidence_of(terms: np.ndarray) -> float:
    """From an object's `evidence`. It is rounded as in objects.csv, so that a threshold divides that table."""
    return round(float(expit(terms @ _WEIGHTS + _BIAS)), 6)
