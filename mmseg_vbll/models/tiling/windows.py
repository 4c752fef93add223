"""Cut an image into sliding windows, and resample their outputs to the original image."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from mmseg.structures import SegDataSample
from torch import Tensor
from torch.nn.functional import pad

from mmseg_vbll.errors import ConfigError
from mmseg_vbll.models.tiling.geometry import pipeline_padding
from mmseg_vbll.models.tiling.lazy_input import LazyInput
from mmseg_vbll.models.tiling.resampling import Axis, resampled_bands, resampled_tiles

#: Smaller inputs are padded to this many pixels a side. MiT fails under 29.
LEAST_SIDE = 32
# Logits in one tile: near the cache on a CPU, and enough to keep a GPU busy.
_TILE_LOGITS = {"cpu": 2**18, "other": 2**24}
# Each band resamples its own coarse lines, so thinner ones would repeat that work.
_LEAST_BAND_ROWS = 16
# Pixels in one batch of windows. A CPU is no faster for more than one.
_BATCH_PIXELS = {"cpu": 0, "other": 2**22}


def _starts(length: int, crop: int, stride: int) -> tuple[int, ...]:
    """mmseg's grid: every `stride` pixels, and a last window flush with the edge."""
    if stride > crop and length > crop:
        raise ConfigError(f"test_cfg.stride {stride} skips pixels between windows of {crop}. Make it no larger.")
    last = max(length - crop, 0)
    return (*range(0, last, stride), last)


def _part_of(axis: Axis, part: slice) -> tuple[Axis, int]:
    """The windows that cover `part` of the original axis, and where they start."""
    source, target = axis.length - sum(axis.padding), axis.original
    margin = 0 if source == target else 2 + source // target
    low, high = max(part.start * source // target - margin, 0), min(part.stop * source // target + margin, source)
    start, stop = (
        axis.padding[0] + end for end in ((source - high, source - low) if axis.flipped else (low, high))
    )
    starts = [first for first in axis.starts if start - axis.extent < first < stop]
    # The rest of those windows is dropped, as padding is.
    padding = start - starts[0], starts[-1] + axis.extent - stop
    shifted = tuple(first - starts[0] for first in starts)
    own = dict(original=part.stop - part.start, resized=(source, target, low, part.start))
    return dataclasses.replace(axis, padding=padding, starts=shifted, **own), starts[0]


class WindowPlan:
    """The windows of one image. Takes the preprocessed 1×C×H×W image, its sample, and the model's `test_cfg`.

    Two entries of the sample's metainfo serve large images. `windows` takes the place of a `test_cfg` that does
    not slide. `only_columns` is a slice of the original image, whose results are what they are in the whole.
    """

    def __init__(
        self, image: Tensor | LazyInput, sample: SegDataSample, settings: Mapping[str, Any] | None
    ) -> None:
        settings = settings or {}
        if settings.get("mode", "whole") == "whole":
            settings = sample.get("windows") or settings
        mode = settings.get("mode", "whole")
        if mode not in ("whole", "slide"):
            raise ConfigError(f"test_cfg.mode={mode!r} is unknown. Choose 'whole' or 'slide'.")
        size = image.shape[2:]
        left, right, top, bottom = sample.get("img_padding_size", sample.get("padding_size", (0, 0, 0, 0)))
        original = sample.get("ori_shape", (size[0] - top - bottom, size[1] - left - right))
        if isinstance(image, Tensor):
            added = pipeline_padding(image[0, :, top : size[0] - bottom, left : size[1] - right], sample.metainfo)
            lacking = [max(LEAST_SIDE - side, 0) for side in size]
            image = pad(image, (0, lacking[1], 0, lacking[0])) if any(lacking) else image
            size, bottom, right = image.shape[2:], bottom + added[0] + lacking[0], right + added[1] + lacking[1]
        crop, stride = (settings["crop_size"], settings["stride"]) if mode == "slide" else (size, size)
        flip = sample.get("flip") and sample.flip_direction
        self.rows, self.columns = (
            Axis(
                original=int(original[index]),
                flipped=flip in (direction, "diagonal"),
                padding=padding,
                starts=_starts(size[index], crop[index], stride[index]),
                extent=min(crop[index], size[index]),
                blend=bool(settings.get("blend")),
            )
            for index, (direction, padding) in enumerate(
                [("vertical", (top, bottom)), ("horizontal", (left, right))]
            )
        )
        self._image, self._left, self._device = image, 0, "cpu" if image.is_cpu else "other"
        #: The size of the whole original image.
        self.pixels = self.rows.original * self.columns.original
        self._enlargement = self.columns.original / (self.columns.length - sum(self.columns.padding))
        if "only_columns" in sample:
            self.columns, self._left = _part_of(self.columns, sample.only_columns)

    def pixels_per_cell(self, cells: int) -> float:
        """How many original pixels a cell covers, if a window's feature map is `cells` wide."""
        return (self.columns.extent / cells * self._enlargement) ** 2

    def window(self, top: int, left: int) -> Tensor:
        left += self._left
        return self._image[:, :, top : top + self.rows.extent, left : left + self.columns.extent]

    def _strip(self, network: Callable[[Tensor], Tensor], top: int) -> Tensor:
        """The outputs of the windows that start at that row, side by side, as C×rows×columns."""
        batch = max(1, _BATCH_PIXELS[self._device] // (self.rows.extent * self.columns.extent))
        # One large block goes back to the system when it is freed. A tensor for each window would not.
        lefts, whole = self.columns.starts, None
        for first in range(0, len(lefts), batch):
            views = torch.cat([self.window(top, left) for left in lefts[first : first + batch]])
            maps = network(views).permute(1, 2, 0, 3)
            if len(lefts) == 1:
                return maps[:, :, 0].contiguous()
            whole = maps.new_empty(*maps.shape[:2], len(lefts), maps.shape[3]) if whole is None else whole
            whole[:, :, first : first + batch] = maps
        assert whole is not None
        return whole.flatten(2)

    def tiles(
        self, network: Callable[[Tensor], Tensor], classes: int, align_corners: bool
    ) -> Iterator[tuple[slice, slice, Tensor]]:
        """Run `network` on batches of windows. Yields rows, columns and 1×C×rows×columns values of the image.

        Overlaps are averaged, and the padding, flip and resizing undone, as mmseg does for plain logits.
        """
        # A tile's height costs four times what its width does, since the columns are resampled first.
        pixels = max(1, _TILE_LOGITS[self._device] // classes)
        width = min(16 * math.ceil(math.sqrt(pixels) / 8), self.columns.original)
        size = max(1, pixels // width), width
        return resampled_tiles(lambda top: self._strip(network, top), self.rows, self.columns, align_corners, size)

    def bands(
        self, network: Callable[[Tensor], Tensor], classes: int, align_corners: bool
    ) -> Iterator[tuple[slice, Tensor]]:
        """The same values, in bands of whole rows, as rows×C×columns."""
        height = max(_LEAST_BAND_ROWS, _TILE_LOGITS[self._device] // (classes * self.columns.original))
        return resampled_bands(
            lambda top: self._strip(network, top).permute(2, 1, 0), self.rows, self.columns, align_corners, height
        )
