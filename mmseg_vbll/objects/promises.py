"""What a random audit of images says of objects: which to accept, and intervals for counts and areas."""

import math
from typing import NamedTuple

import numpy as np

from mmseg_vbll.decisions.areas import MIN_OCCURRENCES, corrected_mean

#: The fewest audited images that give another image a 90% interval.
LEAST_AUDIT = 9


def _most_from_one_image(counts: np.ndarray, audited: int, risk: float) -> int:
    """As many objects as would use up half the risk if they were all false, and at least a usual image's."""
    limits = np.arange(1, counts.max() + 1)
    mean_within = np.cumsum(len(counts) - np.searchsorted(np.sort(counts), limits)) / len(counts)
    affordable = limits[limits / (audited + 1) <= risk / 2 * mean_within]
    return int(max(affordable.max(initial=0), np.median(counts[counts > 0])))


def accept_objects(
    confidence: np.ndarray, images: np.ndarray, false: np.ndarray, audited: np.ndarray, risk: float
) -> np.ndarray:
    """True for each object to accept: those that reach one level of confidence, outside the audit.

    At each level, the audit's false objects for each image estimate those of the others. One more image is added,
    all false, with as many objects as any other has. Lest a crowded image then block them all, only its most
    confident objects take part. With one object in each image, this is `decisions.accept`.

    Args:
        confidence: of each of a run's objects.
        images: the index of each one's image.
        false: whether each is false. Only those of audited images are read.
        audited: for each image, with objects or not, whether it is in the random sample.
        risk: the share of false objects that is allowed among the accepted, on average over audits.
    """
    if not len(images):
        return np.zeros(0, bool)
    by_image, ranks = np.lexsort((-confidence, images)), np.empty(len(images), int)
    ranks[by_image] = np.arange(1, len(images) + 1) - np.searchsorted(images[by_image], images[by_image])
    takes_part = ranks <= _most_from_one_image(np.bincount(images, minlength=len(audited)), audited.sum(), risk)
    is_open, is_known_false = takes_part & ~audited[images], takes_part & audited[images] & false

    order = np.argsort(-confidence)
    accepted, unseen = np.cumsum(is_open[order]), np.maximum.accumulate((ranks * is_open)[order])
    expected = (np.cumsum(is_known_false[order]) + unseen) / (audited.sum() + 1) * (~audited).sum()
    is_last_of_level = np.diff(confidence[order], append=-np.inf) < 0
    # The allowance keeps 1/10 ≤ 0.1 true in floating point.
    passes = (expected <= risk * accepted * (1 + 1e-12)) & is_last_of_level
    return is_open & (confidence >= confidence[order][passes].min(initial=math.inf))


def _conformal_interval(
    predicted: np.ndarray, below: np.ndarray, above: np.ndarray, audited: np.ndarray, truth: np.ndarray
) -> np.ndarray:
    """2×N bounds that hold another image's true value in 90% of cases. `below` and `above` scale its errors."""
    errors = truth - predicted[audited]
    scores = np.sort(errors / np.where(errors < 0, below[audited], above[audited]))
    # Another image's score is as likely to fall in each gap between these. A tenth of the gaps are left out.
    gaps, largest = (len(scores) + 1) // (LEAST_AUDIT + 1), np.abs(scores).max()
    if gaps > 1:
        ends = scores[gaps // 2 - 1], scores[gaps // 2 - gaps]
    else:
        ends = (-largest, largest) if gaps else (math.nan, math.nan)
    bounds = np.array([predicted + score * (below if score < 0 else above) for score in ends])
    bounds[:, audited] = truth
    return bounds


def _whole_numbers(bounds: np.ndarray, most: np.ndarray | float = math.inf) -> np.ndarray:
    """Round the bounds inwards, which loses no whole number. With none between them, round outwards."""
    return np.sort([np.ceil(bounds[0] - 1e-6), np.floor(bounds[1] + 1e-6)], axis=0).clip(0, most) + 0.0


class ImageSums(NamedTuple):
    """For one class, a value for each of N images.

    Attributes:
        counts: its objects.
        pixels: theirs.
        doubtful_counts: the sum of 1 − confidence over them.
        doubtful_pixels: the same, weighted by their pixels.
        missed_pixels: the sum of the class's probability where it is not predicted.
        image_pixels: its pixels with data.
    """

    counts: np.ndarray
    pixels: np.ndarray
    doubtful_counts: np.ndarray
    doubtful_pixels: np.ndarray
    missed_pixels: np.ndarray
    image_pixels: np.ndarray


def count_intervals(sums: ImageSums, audited: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """2×N bounds of each image's count, at 90%. `audited` indexes the images whose true counts are `truth`."""
    scales = sums.doubtful_counts + 0.25, np.sqrt(sums.counts + 1)
    return _whole_numbers(_conformal_interval(sums.counts, *scales, audited, truth))


def area_intervals(sums: ImageSums, audited: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """The same for the pixels of each image's objects."""
    least = sums.image_pixels / 1000
    scales = (
        sums.doubtful_pixels + sums.pixels / 10 + least,
        sums.missed_pixels + sums.missed_pixels.mean() / 3 + least,
    )
    return _whole_numbers(_conformal_interval(sums.pixels, *scales, audited, truth), sums.image_pixels)


def total_count(
    counts: np.ndarray, audited: np.ndarray, truth: np.ndarray, doubt: float = 0
) -> tuple[float, float, float]:
    """The true total of N images' `counts`, and its 95% interval. NaN where the audit is too small for them.

    `doubt` is how far off each of `truth` may be, on average.
    """
    if len(audited) < min(3, len(counts)):
        return math.nan, math.nan, math.nan
    # An image's objects may all be false, and it may hide as many again.
    missed = np.maximum(counts, 1)
    errors = truth - counts[audited]
    corrections = corrected_mean(errors[:, None], counts[:, None], missed[:, None])[:, 0] + [0, -doubt, doubt]
    total, low, high = (
        np.maximum(counts.sum() + len(counts) * corrections, max(truth.sum() - doubt * len(truth), 0))
        .round(6)
        .tolist()
    )
    if len(audited) < len(counts) and ((counts[audited] > 0) | (truth > 0)).sum() < MIN_OCCURRENCES:
        return total, math.nan, math.nan
    return total, math.floor(low), math.ceil(high)
