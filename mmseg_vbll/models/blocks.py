"""The one path from a network's input to labels and maps: windows, their coarse outputs, tiles, and blocks.

A tile is the few thousand pixels that are computed at once. A block is what the caller gets: a whole small image,
or some rows and columns of a large one.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, cast, runtime_checkable

import torch
from mmengine.structures import PixelData
from mmseg.structures import SegDataSample
from torch import Tensor

from mmseg_vbll.maps import MAPS
from mmseg_vbll.models.kernel_check import kernels_pass
from mmseg_vbll.models.resampling import resampled_tiles, sparse_tiles
from mmseg_vbll.models.windows import NetworkInput, WindowPlan

# Logits in one tile: near the cache on a CPU, and enough to keep a GPU busy.
_TILE_LOGITS = {"cpu": 2**18, "other": 2**24}
# Pixels in one tile of the kernels, where they store no value for each class.
_FUSED_PIXELS = 2**21
# Pixels in one batch of windows. A CPU is no faster for more than one.
_BATCH_PIXELS = {"cpu": 0, "other": 2**22}
# Expected Dice takes every class's probability at about this many evenly spaced pixels.
_SAMPLED_PIXELS = 2**15

#: C×h×w tensors by name: each map, and for segmentation `labels` and `logits`. C is 1, but for the logits.
Tensors = dict[str, Tensor]
#: An N×C×h×w stack, and the function that takes those channels apart again once they are resampled.
Coarse = tuple[Tensor, Callable[[Any], Any]]


class BlockModel(Protocol):
    """What `predict_blocks` needs of a model."""

    num_classes: int

    def networks(self) -> Sequence[Any]:
        """One, or two with a second opinion. Each has its own `test_cfg` and `align_corners`."""

    def coarse(self, windows: Tensor, network: Any, plan: WindowPlan) -> Coarse:
        """Run a network on N×C×H×W windows. Its outputs stay at the feature map's resolution."""

    def pixels(self, outputs: Sequence[Any]) -> Tensors:
        """The labels and maps of a tile, from each network's outputs at its pixels."""


@runtime_checkable
class FusedModel(Protocol):
    """What a BlockModel adds to use the Triton kernels. With `plan.fused`, its `coarse` gets sparse tiles."""

    def kernel_setting(self, plan: WindowPlan) -> tuple[Any, ...] | None:
        """All that chooses among the kernels' variants, or None if they do not apply."""

    def kernel_gives_all_maps(self) -> bool:
        """Whether `fused_pixels` needs no tensor with a value for each class and pixel."""

    def fused_pixels(self, outputs: Sequence[Any], step: int) -> Tensors:
        """As `pixels`. In place of `logits` it may give `sampled`, of every `step` rows and columns."""


def class_logits(seg_logits: Tensor) -> Tensor:
    """K×H×W logits with K ≥ 2. mmseg stores a one-channel head's output as a probability."""
    if len(seg_logits) > 1:
        return seg_logits
    return torch.cat([1 - seg_logits, seg_logits]).float().clamp(min=1e-12).log()


def _sample_fields() -> dict[str, str]:
    return {name: spec.sample_field for name, spec in MAPS.items()} | dict(
        labels="pred_sem_seg", logits="seg_logits"
    )


def _sampling_step(height: int, width: int) -> int:
    return math.ceil(math.sqrt(height * width / _SAMPLED_PIXELS))


@dataclass(frozen=True)
class TensorBlock:
    """The prediction for some rows and columns of an image, on the model's device.

    Attributes:
        sampled_at: the rows and columns of the block that expected Dice is computed from.
        sampled_logits: the logits there, which are kept even when `tensors` has none. None for depth.
    """

    rows: slice
    columns: slice
    tensors: Tensors
    sampled_at: tuple[slice, slice]
    sampled_logits: Tensor | None

    @classmethod
    def of_sample(cls, sample: SegDataSample) -> "TensorBlock":
        """The whole image's prediction that mmseg's `predict` has put on a sample."""
        tensors = {name: sample.get(field).data for name, field in _sample_fields().items() if field in sample}
        height, width = next(iter(tensors.values())).shape[1:]
        every = slice(0, None, _sampling_step(height, width))
        sampled = tensors["logits"][:, every, every] if "logits" in tensors else None
        return cls(slice(0, height), slice(0, width), tensors, (every, every), sampled)

    @property
    def maps(self) -> Tensors:
        """In the order of `MAPS`."""
        return {name: self.tensors[name] for name in MAPS if name in self.tensors}

    def to_sample(self, sample: SegDataSample) -> SegDataSample:
        return set_fields(sample, self.tensors)


def set_fields(sample: SegDataSample, tensors: Tensors) -> SegDataSample:
    """Put a prediction on a sample, under mmseg's names."""
    fields = _sample_fields()
    sample.set_data({fields[name]: PixelData(data=values) for name, values in tensors.items()})
    return sample


def _resampled_outputs(
    model: BlockModel, network: Any, image: NetworkInput, plan: WindowPlan, tile_size: tuple[int, int]
) -> Iterator[tuple[slice, slice, Any]]:
    """One network's outputs at the original pixels, a tile at a time."""
    lefts, split = plan.columns.starts, None
    batch = max(1, _BATCH_PIXELS[_kind(image)] // (plan.rows.extent * plan.columns.extent))

    def strip(top: int) -> Tensor:
        """The outputs of the windows that start at that row, side by side: C×h×w, or if fused 1×h×w×C."""
        nonlocal split
        for first in range(0, len(lefts), batch):
            windows = [plan.window(image, top, left) for left in lefts[first : first + batch]]
            stack, split = model.coarse(torch.cat(windows) if len(windows) > 1 else windows[0], network, plan)
            stack = stack.movedim(1, -1)[:, None] if plan.fused else stack
            if len(lefts) == 1:
                return stack[0].contiguous()
            if not first:
                # One large tensor goes back to the system when it is freed. One for each window would not.
                joined = stack.new_empty(*stack.shape[1:3], len(lefts), *stack.shape[3:])
            joined[:, :, first : first + batch] = stack.movedim(0, 2)
            del stack, windows
        return joined.flatten(2, 3)

    layout = strip, plan.rows, plan.columns, network.align_corners
    tiles = sparse_tiles(*layout, tile_size[0]) if plan.fused else resampled_tiles(*layout, tile_size)
    for rows, columns, tile in tiles:
        assert split is not None
        yield rows, columns, split(tile)


def _kind(image: NetworkInput) -> str:
    return "cpu" if image.device.type == "cpu" else "other"


def _tiles(
    model: BlockModel, image: NetworkInput, plan: WindowPlan, keep_logits: bool
) -> Iterator[tuple[slice, slice, Tensors]]:
    # With many classes a CPU's tile grows, up to four times, since each has a fixed cost in Python.
    growth = min(max(model.num_classes // 32, 1), 4) if _kind(image) == "cpu" else 1
    pixels, width = max(1, growth * _TILE_LOGITS[_kind(image)] // model.num_classes), plan.columns.original
    step, predict = 1, model.pixels
    if plan.fused:
        fused = cast(FusedModel, model)
        if fused.kernel_gives_all_maps() and not keep_logits:
            pixels, step = _FUSED_PIXELS, _sampling_step(plan.size[0], width)
        predict = functools.partial(fused.fused_pixels, step=step)
    else:
        # A tile's height costs four times what its width does, since the columns are resampled first.
        width = min(16 * math.ceil(math.sqrt(pixels) / 8), width)
    # Each tile starts on a sampled row.
    size = step * math.ceil(max(1, pixels // width) / step), width
    streams = [_resampled_outputs(model, net, image, plan.for_network(net), size) for net in model.networks()]
    for tiles in zip(*streams, strict=True):
        rows, columns, _ = tiles[0]
        yield rows, columns, predict([outputs for _, _, outputs in tiles])


def _joined_tiles(
    tiles: Iterable[tuple[slice, slice, Tensors]], height: int, span: slice, block_rows: int, keep_logits: bool
) -> Iterator[TensorBlock]:
    """Copy the tiles of one span of columns, which come in reading order, into blocks of `block_rows` rows."""
    width, sampled = span.stop - span.start, None
    step = _sampling_step(height, width)
    unfinished: dict[int, Tensors] = {}

    def sampled_part(lines: slice) -> slice:
        return slice(math.ceil(lines.start / step), math.ceil(lines.stop / step))

    for rows, columns, tensors in tiles:
        taken = tensors.pop("sampled", None)
        if "logits" in tensors:
            logits = tensors["logits"] if keep_logits else tensors.pop("logits")
            taken = logits[:, -rows.start % step :: step, -columns.start % step :: step]
        if taken is not None:
            if sampled is None:
                sampled = taken.new_empty(len(taken), math.ceil(height / step), math.ceil(width / step))
            sampled[:, sampled_part(rows), sampled_part(columns)] = taken
            # Stock metrics expect int64, and that would be a third of a block without logits.
            tensors["labels"] = tensors["labels"] if keep_logits else tensors["labels"].short()
        for top in range(rows.start - rows.start % block_rows, rows.stop, block_rows):
            bottom = min(top + block_rows, height)
            start, stop = max(rows.start, top), min(rows.stop, bottom)
            if top not in unfinished:
                unfinished[top] = {name: t.new_empty(len(t), bottom - top, width) for name, t in tensors.items()}
            for name, values in tensors.items():
                shared = values[:, start - rows.start : stop - rows.start]
                unfinished[top][name][:, start - top : stop - top, columns] = shared
            if stop == bottom and columns.stop == width:
                lines = slice(top, bottom)
                sampled_at = slice(-top % step, None, step), slice(0, None, step)
                sampled_logits = None if sampled is None else sampled[:, sampled_part(lines)]
                yield TensorBlock(lines, span, unfinished.pop(top), sampled_at, sampled_logits)


def _blocks(model: BlockModel, image: NetworkInput, plan: WindowPlan, keep_logits: bool) -> Iterator[TensorBlock]:
    (height, width), (block_rows, block_columns) = plan.size, plan.block_size or plan.size
    for left in range(0, width, block_columns):
        span = slice(left, min(left + block_columns, width))
        part = replace(plan, only_columns=span) if block_columns < width else plan
        yield from _joined_tiles(_tiles(model, image, part, keep_logits), height, span, block_rows, keep_logits)


@torch.no_grad()
def predict_blocks(
    model: BlockModel, image: NetworkInput, plan: WindowPlan, keep_logits: bool = False
) -> Iterator[TensorBlock]:
    """Predict an image in blocks of `plan.block_size`, down each span of columns in turn.

    Overlaps are averaged, and the padding, flip and resizing undone, as mmseg does for plain logits. Without
    `keep_logits`, no tensor has a value for each class and pixel. On CUDA, the Triton kernels do the work.
    """

    def first_block(fused: bool) -> Tensors:
        block = next(_blocks(model, image, replace(plan, fused=fused), keep_logits))
        return block.tensors | dict(logits=cast(Tensor, block.sampled_logits))

    setting = model.kernel_setting(plan) if isinstance(model, FusedModel) else None
    fused = setting is not None and kernels_pass((setting, keep_logits, image.device), first_block)
    yield from _blocks(model, image, replace(plan, fused=fused), keep_logits)
