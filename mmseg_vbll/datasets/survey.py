"""Read every image and mask once, and keep the summary that the checks and `init` need."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from tqdm import tqdm

from mmseg_vbll.errors import DataError
from mmseg_vbll.files.band_summary import BandSummary, summarise_bands
from mmseg_vbll.files.decoding import decode
from mmseg_vbll.files.geotiff import check_same_grid
from mmseg_vbll.files.image_format import ImageFormat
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
        bands: the image's bands and their values.
        mask: the mask's values.
        problems: a message for each thing that stops these files from being used.
    """

    pair: Pair
    size: tuple[int, ...] | None = None
    rotated: bool = False
    bands: BandSummary | None = None
    mask: MaskContent | None = None
    problems: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Survey:
    """Reads pairs of files. With `scaled=False`, images need not suit `image_format`."""

    masks: bool = True
    orientation: str | None = None
    image_format: ImageFormat = field(default_factory=ImageFormat)
    scaled: bool = True

    def of(self, pair: Pair) -> Finding:
        finding, turn = Finding(pair), 1
        try:
            file = decode(pair.image)
            turn, finding.size, finding.rotated = file.orientation, file.values.shape[:2], file.orientation != 1
            finding.bands, _ = summarise_bands(file, self.image_format)
            # A plain 8-bit picture has no moments, and suits any format that names no bands.
            if self.scaled and (finding.bands.moments is not None or self.image_format.band_numbers):
                self.image_format.read(file, pair.image)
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
            if finding.bands is not None and finding.bands.georeferenced:
                check_same_grid(pair.image, pair.masks[0])
        except DataError as error:
            finding.problems.append(str(error))
        return finding

    def of_all(self, pairs: Sequence[Pair], title: str) -> list[Finding]:
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
            return list(tqdm(pool.map(self.of, pairs), title, len(pairs), unit="image", delay=1))
