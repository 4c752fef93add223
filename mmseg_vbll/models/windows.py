"""Plan how an image is resized, flipped, padded and cut into windows, so that all of that can be undone."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from mmseg.structures import SegDataSample
from torch import Tensor
from torch.nn.functional import pad

from mmseg_vbll.errors import ConfigError
from mmseg_vbll.models.geometry import size_before_pad
from mmseg_vbll.models.resampling import Axis

#: Smaller inputs are padded to this many pixels a side. MiT fails under 29.
LEAST_SIDE = 32


@dataclass(frozen=True)
class NetworkInput:
    """An image as the network takes it: resized, flipped and normalised. It need not be in memory all at once.

    Attributes:
        read: gives some rows and columns, as 1×C×h×w.
        size: the height and width that `read` covers.
        device: where those tensors are.
        fill: the value of any padding from `size` to the plan's `padded_size`.
    """

    read: Callable[[slice, slice], Tensor]
    size: Sequence[int]
    device: torch.device
    fill: float = 0

    @classmethod
    def of_tensor(cls, image: Tensor) -> "NetworkInput":
        """Takes a preprocessed 1×C×H×W image."""
        return cls(lambda rows, columns: image[:, :, rows, columns], image.shape[2:], image.device)


def _window_starts(length: int, crop: int, stride: int) -> tuple[int, ...]:
    """mmseg's grid: every `stride` pixels, and a last window flush with the edge."""
    if stride > crop and length > crop:
        raise ConfigError(f"test_cfg.stride {stride} skips pixels between windows of {crop}. Make it no larger.")
    last = max(length - crop, 0)
    return (*range(0, last, stride), last)


@dataclass(frozen=True)
class WindowPlan:
    """Where a network's windows lie in an image. Sizes are a height and a width.

    Attributes:
        size: of the original image, and so of the results.
        scaled_size: after resizing.
        padded_size: after padding too. A side under LEAST_SIDE is padded further, with zeros.
        offset: the padding above and to the left.
        flip: 'horizontal', 'vertical', 'diagonal' or None.
        test_cfg: the network's. `for_network` sets it.
        large_test_cfg: for an image that is too large to be whole, the windows of a network that does not slide.
        block_size: of the blocks that the results come in. None gives one block.
        only_columns: the columns of the original image that are wanted, if not all.
        metainfo: the sample's, which some stock networks read.
        fused: whether the Triton kernels compute the cells and pixels. `predict_blocks` sets it.
    """

    size: Sequence[int]
    scaled_size: Sequence[int]
    padded_size: Sequence[int]
    offset: Sequence[int] = (0, 0)
    flip: str | None = None
    test_cfg: Mapping[str, Any] = field(default_factory=dict)
    large_test_cfg: Mapping[str, Any] | None = None
    block_size: Sequence[int] | None = None
    only_columns: slice | None = None
    metainfo: Mapping[str, Any] = field(default_factory=dict)
    fused: bool = False

    @classmethod
    def of_sample(
        cls, image: Tensor, sample: SegDataSample, scaled_size: Sequence[int] | None = None
    ) -> "WindowPlan":
        """For a 1×C×H×W image from mmseg's test pipeline. Without `scaled_size`, any `Pad` has to be inferred."""
        meta, (height, width) = sample.metainfo, image.shape[2:]
        left, right, top, bottom = meta.get("img_padding_size", meta.get("padding_size", (0, 0, 0, 0)))
        piped = image[0, :, top : height - bottom, left : width - right]
        return cls(
            size=meta.get("ori_shape", piped.shape[1:])[:2],
            scaled_size=scaled_size or size_before_pad(piped, meta),
            padded_size=(height, width),
            offset=(top, left),
            flip=meta["flip_direction"] if meta.get("flip") else None,
            metainfo=meta,
        )

    def for_network(self, network: Any) -> "WindowPlan":
        test_cfg = network.test_cfg or {}
        mode = test_cfg.get("mode", "whole")
        if mode not in ("whole", "slide"):
            raise ConfigError(f"test_cfg.mode={mode!r} is unknown. Choose 'whole' or 'slide'.")
        return replace(self, test_cfg=test_cfg if mode == "slide" else self.large_test_cfg or test_cfg)

    @property
    def slides(self) -> bool:
        return self.test_cfg.get("mode") == "slide"

    def _axis(self, index: int, flipped_by: str) -> Axis:
        length, before = max(self.padded_size[index], LEAST_SIDE), self.offset[index]
        crop, stride = (self.test_cfg[key][index] if self.slides else length for key in ("crop_size", "stride"))
        return Axis(
            original=int(self.size[index]),
            flipped=self.flip in (flipped_by, "diagonal"),
            padding=(before, length - before - self.scaled_size[index]),
            starts=_window_starts(length, crop, stride),
            extent=min(crop, length),
            blend=bool(self.test_cfg.get("blend")),
        )

    @functools.cached_property
    def rows(self) -> Axis:
        return self._axis(0, "vertical")

    @functools.cached_property
    def columns(self) -> Axis:
        axis = self._axis(1, "horizontal")
        return axis.part(self.only_columns) if self.only_columns else axis

    def pixels_per_cell(self, cells: int) -> float:
        """How many original pixels a cell covers, if a window's feature map is `cells` wide."""
        return (self.columns.extent / cells * self.size[1] / self.scaled_size[1]) ** 2

    def window(self, image: NetworkInput, top: int, left: int) -> Tensor:
        """The 1×C×h×w window that starts there. It is padded where it reaches beyond `image`."""
        (height, width), bottom, right = image.size, top + self.rows.extent, left + self.columns.extent
        if bottom <= height and right <= width:
            return image.read(slice(top, bottom), slice(left, right))
        # A window may lie wholly in the padding. One line is read all the same, to learn the channels.
        rows = slice(min(top, height - 1), min(bottom, height))
        columns = slice(min(left, width - 1), min(right, width))
        inside = image.read(rows, columns)[:, :, top - rows.start :, left - columns.start :]
        padding = 0, self.columns.extent - inside.shape[3], 0, self.rows.extent - inside.shape[2]
        window = pad(inside, padding, value=image.fill)
        window[:, :, max(self.padded_size[0] - top, 0) :] = 0
        window[:, :, :, max(self.padded_size[1] - left, 0) :] = 0
        return window
