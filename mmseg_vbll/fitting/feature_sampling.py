"""Read feature maps of different resolutions at the same image points."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

#: The number of training pixels that the novelty score is fitted on.
NOVELTY_PIXELS = 2**15


def nearest_rows(maps: Sequence[Tensor], grid: Tensor, align_corners: bool) -> Tensor:
    """Sample N×C×h×w maps at an N×1×P×2 `grid_sample` grid. Returns (N·P)×ΣC, with the channels concatenated."""
    read = (grid_sample(values, grid.to(values), "nearest", "border", align_corners) for values in maps)
    return torch.cat([values.float() for values in read], dim=1).movedim(1, -1).flatten(0, 2)
