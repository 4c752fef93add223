"""Read every image and mask once, and keep the summary that the checks and `init` need."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
from tqdm import tqdm

from mmseg_vbll.errors import DataError
from mmseg_vbll.files.decoding import decode
from mmseg_vbll.files.images import ValueRange, is_deep, picture_of
from mmseg_vbll.files.listing import Pair
from mmseg_vbll.files.masks import MaskContent, check_same_size, read_mask

_MAX_THREADS = 8


@dataclass
class Finding:
    """The summary of an image and its mask. A field stays None if its file could not be read.

    Attributes:
        pair: the files.
        size: the upright image's height and width.
        rotated: whether the image has an EXIF rotation or mirroring.
        deep_range: for more than 8 bits, the 0.1% and 99.9% quantiles of the values.
        mask: the mask's values.
        problems: a message for each thing that stops these files from being used.
    """

    pair: Pair
    size: tuple[int, ...] | None = None
    rotated: bool = False
    deep_range: tuple[float, float] | None = None
    mask: MaskContent | None = None
    problems: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Survey:
    """Reads pairs of files. With `scaled=False`, images of more than 8 bits need no `value_range`."""

    masks: bool = True
    orientation: str | None = None
    value_range: ValueRange = None
    scaled: bool = True

    def of(self, pair: Pair) -> Finding:
        finding, turn = Finding(pair), 1
        try:
            file = decode(pair.image)
            turn, finding.size, finding.rotated = file.orientation, file.values.shape[:2], file.orientation != 1
            if is_deep(file.values):
                low, high = np.quantile(file.values[::2, ::2], (0.001, 0.999)).tolist()
                finding.deep_range = low, high
                if self.scaled or not np.isfinite(file.values).all():
                    picture_of(file, self.value_range, pair.image)
        except DataError as error:
            finding.problems.append(str(error))
        if not self.masks:
            return finding
        try:
            if len(pair.masks) != 1:
                found = f"several masks: {', '.join(map(str, pair.masks))}" if pair.masks else "no mask"
                raise DataError(f"{pair.image} has {found}. Give it one of the same name, or remove it.")
            finding.mask = read_mask(pair.masks[0], turn if self.orientation == "stored" else 1).content
            if finding.size is not None:
                check_same_size(finding.mask, pair.image, finding.size, finding.rotated)
        except DataError as error:
            finding.problems.append(str(error))
        return finding

    def of_all(self, pairs: Sequence[Pair], title: str) -> list[Finding]:
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
            return list(tqdm(pool.map(self.of, pairs), title, len(pairs), unit="image", delay=1))
