"""Read every image and mask once, and keep the summary that the checks and `init` need."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.band_summary import BandSummary, summarise_bands
from mmseg_vbll.io.decoding import decode
from mmseg_vbll.io.duplicates import thumbnail_of
from mmseg_vbll.io.geotiff import check_same_grid
from mmseg_vbll.io.image_format import ImageFormat
from mmseg_vbll.io.listing import Pair
from mmseg_vbll.io.masks import Value
from mmseg_vbll.labels import MaskSpec, read_mask
from mmseg_vbll.labels.mask_file import MaskContent
from mmseg_vbll.labels.reader import only_mask, read_mask_of
from mmseg_vbll.labels.soft_edges import with_edges
from mmseg_vbll.log import progress_bar

_MAX_THREADS = 8


@dataclass
class PairStats:
    """The summary of an image and its mask. A field stays None if its file could not be read.

    Attributes:
        pair: the files.
        size: the upright image's height and width.
        bands: the image's bands and their values.
        mask: the mask's values.
        border: those of its outermost pixels.
        problems: a message for each thing that stops these files from being used.
        thumbnail: what duplicates are found by.
        digest: a hash of the pixels, which exact copies share.
    """

    pair: Pair
    size: tuple[int, ...] | None = None
    bands: BandSummary | None = None
    mask: MaskContent | None = None
    border: dict[Value, int] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    thumbnail: np.ndarray | None = None
    digest: int = 0


@dataclass(frozen=True)
class Survey:
    """Reads pairs. With no `masks` it reads only images, and with `scaled=False` they need not suit the format."""

    masks: MaskSpec | None
    image_format: ImageFormat = field(default_factory=ImageFormat)
    scaled: bool = True

    def of(self, pair: Pair) -> PairStats:
        finding, turn, valid = PairStats(pair), 1, None
        try:
            file = decode(pair.image)
            turn, finding.size = file.orientation, file.values.shape[:2]
            finding.bands, valid = summarise_bands(file, self.image_format)
            finding.thumbnail, finding.digest = thumbnail_of(file.values, valid), hash(file.values.tobytes())
            # A plain 8-bit picture has no moments, and suits any format that names no bands.
            if self.scaled and (finding.bands.moments is not None or self.image_format.band_numbers):
                self.image_format.read(file, pair.image)
        except DataError as error:
            finding.problems.append(str(error))
        if not self.masks:
            return finding
        try:
            source = only_mask(pair)
            if finding.size is not None:
                spec = self.masks.for_file(source)
                mask = read_mask_of(pair.image, source, finding.size, turn, spec.orientation, valid)
                finding.mask = with_edges(mask) if spec.encoding.soft_edges else mask.content
                finding.border = mask.count_border()
            elif isinstance(source, Path):
                read_mask(source)
            if finding.bands is not None and finding.bands.georeferenced and isinstance(source, Path):
                check_same_grid(pair.image, source)
        except DataError as error:
            finding.problems.append(str(error))
        return finding

    def of_all(self, pairs: Sequence[Pair], title: str) -> list[PairStats]:
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
            return list(progress_bar(pool.map(self.of, pairs), title, len(pairs), unit="image", delay=1))
