"""Compute the images' features, and keep those of some random pixels of each as candidates for questions.

Tokens lie in the feature cache on disk. Only the last few images' features are in memory, so the memory that a
session takes does not grow with its folder.
"""

import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from mmseg_vbll.errors import DataError
from mmseg_vbll.fitting.feature_cache import cached_features
from mmseg_vbll.log import progress_bar
from mmseg_vbll.models import UncertaintyEncoderDecoder
from mmseg_vbll.teaching.images import Images
from mmseg_vbll.teaching.learner import Widths

# The candidates of the whole folder, and the least and most of one part.
_CANDIDATES, _LEAST_CANDIDATES, _MOST_CANDIDATES = 2**16, 2, 1024
_KEPT_BYTES = 2**27


@dataclass(frozen=True)
class Features:
    """One part's features.

    Attributes:
        levels: 1×C×h×w maps of the filters, the tokens, and the logits of any starting model.
        size: the part's height and width.
        valid: which of those pixels hold data. None if all do.
    """

    levels: list[Tensor]
    size: tuple[int, int]
    valid: np.ndarray | None

    def at(self, pixels: np.ndarray) -> Tensor:
        """The rows of P pixels, which are given as P×2 row and column numbers."""
        grid = torch.from_numpy(2 * (pixels + 0.5) / self.size - 1).float().flip(1)[None, None]
        sampled = [grid_sample(level, grid, "bilinear", "border", False)[0, :, 0].T for level in self.levels]
        return torch.cat(sampled, dim=1)

    def random_pixels(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Up to `count` different pixels that hold data."""
        among = np.arange(np.prod(self.size)) if self.valid is None else np.flatnonzero(self.valid)
        return np.stack(np.divmod(random.choice(among, min(count, len(among)), False), self.size[1]), axis=1)


class Encoder:
    """Any thread may ask for features, while another runs `encode_all`.

    Args:
        images: what to encode.
        network: its backbone is used.
        has_base: whether its head is a fitted one, whose logits the learner adds to.

    Attributes:
        encoded: whether each part has been encoded.
        base_bank: the unit-length tokens of patches that the starting model learned from, if it kept any.
    """

    def __init__(self, images: Images, network: UncertaintyEncoderDecoder, has_base: bool) -> None:
        self.images, self.network, head = images, network, network.decode_head
        filters, tokens = head.in_channels
        self.widths = Widths(images.bands, filters, tokens, head.num_classes if has_base else 0)
        banks = (getattr(scorer, "bank", None) for scorer in network.ready_scorers())
        self.base_bank = next(
            (bank.cpu() for bank in banks if bank is not None), torch.empty(0, self.widths.tokens)
        )
        count = len(images.parts)
        self.encoded = np.zeros(count, bool)
        self._per_part = int(np.clip(_CANDIDATES // count, _LEAST_CANDIDATES, _MOST_CANDIDATES))
        self._rows = torch.empty(count * self._per_part, self.widths.features + self.widths.base, dtype=torch.half)
        self._pixels = np.zeros((len(self._rows), 2), int)
        self._filled = np.zeros(len(self._rows), bool)
        self._kept: dict[int, Features] = {}
        self._waiting = deque(self._spread_order())
        self._lock, self._stopped = threading.Lock(), threading.Event()

    def _spread_order(self) -> list[int]:
        """Files in random order, so that the first few stand for the folder. Each file's parts stay together."""
        random, files = np.random.default_rng(0), list(self.images.parts_of.values())
        return [int(part) for file in random.permutation(len(files)) for part in random.permutation(files[file])]

    @torch.no_grad()
    def _compute(self, index: int) -> Features:
        raster = self.images.read(index)
        with cached_features():
            levels = list(self.network.extract_feat(self.images.network_input(index, raster)))
        if self.widths.base:
            head = self.network.decode_head
            logits = torch.cat([head.cls_seg(band) for band in head.feature_bands(levels)], dim=2)
            # A new class starts from 0, which is then the others' mean.
            levels.append(logits - logits.mean(1, keepdim=True))
        features = Features([level.cpu() for level in levels], raster.size, raster.valid)
        if not self.encoded[index]:
            pixels = features.random_pixels(self._per_part, np.random.default_rng(index))
            place = slice(index * self._per_part, index * self._per_part + len(pixels))
            self._rows[place], self._pixels[place] = features.at(pixels), pixels
            self._filled[place] = self.encoded[index] = True
        return features

    def features(self, index: int) -> Features:
        """Raises DataError if the part cannot be read."""
        features = self._kept.get(index) or self._compute(index)
        with self._lock:
            self._kept.pop(index, None)
            self._kept[index] = features
            while len(self._kept) > 1 and self._kept_bytes() > _KEPT_BYTES:
                del self._kept[next(iter(self._kept))]
        return features

    def _kept_bytes(self) -> int:
        return sum(level.nbytes for features in self._kept.values() for level in features.levels)

    def candidates(self, count: int, random: np.random.Generator) -> tuple[Tensor, np.ndarray]:
        """The rows of up to `count` random pixels of the parts encoded so far, and their part, row and column."""
        filled = np.flatnonzero(self._filled)
        chosen = random.choice(filled, min(count, len(filled)), replace=False)
        places = np.column_stack([chosen // self._per_part, self._pixels[chosen]])
        return self._rows.index_select(0, torch.from_numpy(chosen)).float(), places

    def hurry(self, indices: Iterable[int]) -> None:
        """Make `encode_all` take these parts next."""
        self._waiting.extendleft(indices)

    def encode_first(self) -> None:
        """Make sure that there are candidates, if any part holds data."""
        for index in range(len(self.encoded)):
            if self._filled.any():
                return
            with suppress(DataError):
                self._compute(index)

    def encode_all(self) -> None:
        """Encode every part that can be read, unless `stop` is called."""
        with progress_bar(total=len(self.encoded), desc="Encoding", unit="image") as progress:
            while self._waiting and not self._stopped.is_set():
                index = self._waiting.popleft()
                with suppress(DataError):
                    if not self.encoded[index]:
                        # The margins of a scene are often blank.
                        is_cut = self.images.parts[index].size != self.images.parts[index].file_size
                        valid = self.images.read(index).valid if is_cut else None
                        if valid is None or valid.any():
                            self._compute(index)
                        self.encoded[index] = True
                progress.update(int(self.encoded.sum()) - progress.n)

    def stop(self) -> None:
        self._stopped.set()
