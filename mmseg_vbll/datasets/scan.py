"""Read every image and mask once, and keep the summary that the checks and `init` need."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.band_summary import BandSummary, summarise_bands
from mmseg_vbll.io.decoding import decode
from mmseg_vbll.io.duplicates import thumbnail_of
from mmseg_vbll.io.image_format import ImageFormat
from mmseg_vbll.io.listing import Pair
from mmseg_vbll.io.mask_values import Value
from mmseg_vbll.labels import ImageInfo, MaskSpec, read_mask
from mmseg_vbll.labels.checks import only_mask
from mmseg_vbll.labels.mask_file import MaskContent
from mmseg_vbll.log import progress_bar

_MAX_THREADS = 8


@dataclass
class PairStats:
    """The summary of an image and its mask. A field stays None if its file could not be read.

    Attributes:
        pair: the files.
        image_format: how the image is read.
        size: the upright image's height and width.
        bands: the image's bands and their values.
        mask: the mask's values.
        border: the number of its outermost pixels with each value.
        problems: a message for each thing that stops these files from being used.
        thumbnail: what duplicates are found by.
        digest: a hash of the pixels, which exact copies share.
    """

    pair: Pair
    image_format: ImageFormat
    size: tuple[int, ...] | None = None
    bands: BandSummary | None = None
    mask: MaskContent | None = None
    border: dict[Value, int] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    thumbnail: np.ndarray | None = None
    digest: int = 0

    def count_labels(self, spec: MaskSpec, counts: Mapping[Value, int] | None = None) -> Counter[int]:
        """Count each label's pixels in the mask, or in `counts` of its values. DataError if a value has none."""
        assert self.mask is not None
        counts = self.mask.counts if counts is None else counts
        labels, pixels = spec.for_file(self.pair.masks[0]).encoding.labels_of(self.mask), Counter[int]()
        for label, value in zip(labels, self.mask.counts, strict=True):
            pixels[label] += counts.get(value, 0)
        return pixels

    def read_labels(self, spec: MaskSpec) -> np.ndarray:
        """Read the files again, for the H×W labels. They are void where the image has no data."""
        file = decode(self.pair.image)
        _, valid = summarise_bands(file, self.image_format)
        return spec.read_labels(ImageInfo.of(self.pair.image, file, valid), self.pair.masks[0])


def _scan_pair(pair: Pair, masks: MaskSpec | None, image_format: ImageFormat, check_format: bool) -> PairStats:
    stats, image = PairStats(pair, image_format), None
    try:
        file = decode(pair.image)
        stats.size, image = file.values.shape[:2], ImageInfo.of(pair.image, file, None)
        stats.bands, valid = summarise_bands(file, image_format)
        image = ImageInfo.of(pair.image, file, valid)
        stats.thumbnail, stats.digest = thumbnail_of(file.values, valid), hash(file.values.tobytes())
        # A plain 8-bit picture has no moments, and suits any format that names no bands.
        if check_format and (stats.bands.moments is not None or image_format.band_numbers):
            image_format.read(file, pair.image)
    except DataError as error:
        stats.problems.append(str(error))
    if masks is None:
        return stats
    try:
        source = only_mask(pair)
        if image is not None:
            mask = masks.read_checked(image, source)
            stats.mask, stats.border = mask.content, mask.count_border()
        elif isinstance(source, Path):
            read_mask(source)
    except DataError as error:
        stats.problems.append(str(error))
    return stats


def scan_pairs(
    pairs: Sequence[Pair], masks: MaskSpec | None, image_format: ImageFormat, title: str, check_format: bool = True
) -> list[PairStats]:
    """Summarise each pair, on several threads, under a progress bar with that `title`.

    With no `masks` only the images are read. Without `check_format`, they need not suit `image_format`.
    """
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        results = pool.map(lambda pair: _scan_pair(pair, masks, image_format, check_format), pairs)
        return list(progress_bar(results, title, len(pairs), unit="image", delay=1))
