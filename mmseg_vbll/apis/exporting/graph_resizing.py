"""Resizing and padding of N×H×W×C images, for a graph that takes any size.

Lengths are tensors, so that the graph works them out as `predict` does, and tracing fixes none of them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad
from torch.overrides import TorchFunctionMode

#: For each of L places, the T indices that it is made from and their weights. Both are T×L.
Taps = tuple[Tensor, Tensor]

# OpenCV's weights for bytes are multiples of one over this.
_OPENCV_STEPS = 2048


def count_to(length: Tensor) -> Tensor:
    return torch.arange(length.item())


def as_length(side: int) -> Tensor:
    return torch.full((), side, dtype=torch.long)


def size_of(images: Tensor) -> Tensor:
    return torch.stack([as_length(side) for side in images.shape[1:3]])


def scaled_length(size: Tensor, factor: Tensor | Sequence[float] | float) -> Tensor:
    """Rounded as mmcv does it, in double precision."""
    return (size.double() * torch.as_tensor(factor, dtype=torch.float64) + 0.5).long()


def bilinear_taps(index: Tensor, source: Tensor, target: Tensor, align_corners: bool) -> Taps:
    """For `index` of any shape, which takes the place of L."""
    if align_corners:
        top, bottom = index * (source - 1), (target - 1).clamp(min=1)
    else:
        top, bottom = ((2 * index + 1) * source - target).clamp(min=0), 2 * target
    before = top // bottom
    share = (top - before * bottom).float() / bottom.float()
    return torch.stack([before, (before + 1).minimum(source - 1)]), torch.stack([1 - share, share])


def gathered(values: Tensor, axis: int, index: Tensor) -> Tensor:
    """`index` has any shape, and takes the place of that axis."""
    return values[(slice(None),) * axis + (index,)]


def weighted(values: Tensor, axis: int, taps: Taps) -> Tensor:
    """Each term along an axis, with T before it."""
    return gathered(values, axis, taps[0]) * taps[1][(..., *[None] * (values.dim() - axis - 1))]


def resized_as_opencv(images: Tensor, size: Tensor) -> Tensor:
    """Bilinear. Integer images get OpenCV's fixed-point arithmetic, since a level more or less moves labels."""
    present = size_of(images)
    for axis in (2, 1):
        source, target = present[axis - 1], size[axis - 1]
        place = ((count_to(target).double() + 0.5) * (source.double() / target.double()) - 0.5).float()
        place = place.clamp(min=0).minimum(source.float() - 1) if axis == 2 else place
        share, before = place - place.floor(), place.floor().long()
        index = torch.stack([before, before + 1]).clamp(min=0).minimum(source - 1)
        weights = torch.stack([1 - share, share])
        if images.is_floating_point():
            images = weighted(images, axis, (index, weights)).sum(axis)
            continue
        first, second = weighted(images, axis, (index, (weights * _OPENCV_STEPS).round().int())).unbind(axis)
        images = (first + second) // 16 if axis == 2 else (first // 2**16 + second // 2**16 + 2) // 4
    return images


def resized_with_antialiasing(images: Tensor, scale: float) -> Tensor:
    """Pillow's bicubic resizing, as `predict --scale` does it."""
    present, images = size_of(images), images.float()
    size = scaled_length(present, scale).clamp(min=1)
    for axis in (2, 1):
        source, target = present[axis - 1], size[axis - 1]
        ratio = source.double() / target.double()
        centres, width = (count_to(target).double() + 0.5) * ratio, ratio.float().clamp(min=1)
        reach = (2 * width).ceil().long()
        index = centres.long() + (count_to(2 * reach + 1) - reach)[:, None]
        distance = (index.double() + 0.5 - centres).float().abs() / width
        near, far = (
            (1.5 * distance - 2.5) * distance**2 + 1,
            ((2.5 - 0.5 * distance) * distance - 4) * distance + 2,
        )
        weights = near.where(distance < 1, far) * ((distance < 2) & (index >= 0) & (index < source)).float()
        taps = index.clamp(min=0).minimum(source - 1), weights / weights.sum(0)
        images = weighted(images, axis, taps).sum(axis)
    return images


def rounded_up(size: Tensor, divisor: int) -> Tensor:
    return (size + divisor - 1) // divisor * divisor


def padded(images: Tensor, size: Tensor, value: float) -> Tensor:
    """At the bottom and the right, to at least `size`."""
    present, images = size_of(images), images.float()
    for axis in (1, 2):
        length = present[axis - 1]
        index = count_to(size[axis - 1].maximum(length))
        inside = (index < length)[(..., *[None] * (3 - axis))]
        images = gathered(images, axis, index.minimum(length - 1)).where(inside, float(value))
    return images


def _bicubic_matrix(source: int, target: int) -> Tensor:
    """torch's bicubic weights, for an axis that has two more values at each end."""
    centres = (torch.arange(target) + 0.5) * as_length(source) / as_length(target) + 1.5
    distance = (centres[:, None] - torch.arange(source + 4)).abs().clamp(max=2)
    near, far = (1.25 * distance - 2.25) * distance**2 + 1, -0.75 * (distance - 1) * (distance - 2) ** 2
    return near.where(distance < 1, far)


class BicubicByMatrices(TorchFunctionMode):
    """A context that resizes N×C×H×W maps by two products. onnxruntime's bicubic Resize is many times slower."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_bicubic = func is interpolate and kwargs["mode"] == "bicubic"
        if (
            not is_bicubic
            or kwargs["align_corners"]
            or kwargs["antialias"]
            or not isinstance(kwargs["size"], Sequence)
        ):
            return func(*args, **kwargs)
        down, across = map(_bicubic_matrix, args[0].shape[2:], kwargs["size"])
        return down @ (pad(args[0], (2, 2, 2, 2), mode="replicate") @ across.T)
