"""mmseg's resizing calls `int` on the sizes of its input, which fixes them in a traced graph."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from mmseg.models.utils import Upsample, resize
from torch import Tensor


def _upsample(layer: Upsample, maps: Tensor) -> Tensor:
    """`Upsample.forward`, with symbolic sizes."""
    factor = layer.scale_factor
    size = layer.size or [
        side * int(factor) if factor.is_integer() else torch.sym_int(side * factor) for side in maps.shape[-2:]
    ]
    return resize(maps, size, None, layer.mode, layer.align_corners)


@contextmanager
def keeping_sizes_free() -> Iterator[None]:
    """Replace mmseg's resizing while a graph is traced, and restore it afterwards."""
    # `resize` needs the sizes only for a warning, which its last argument turns off.
    defaults, forward = resize.__defaults__, Upsample.forward
    resize.__defaults__, Upsample.forward = (*defaults[:-1], False), _upsample
    try:
        yield
    finally:
        resize.__defaults__, Upsample.forward = defaults, forward
