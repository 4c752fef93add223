"""Histograms that cover every float32 with the same relative width, so that no range has to be chosen.

A bin is a float's sign, exponent and first 9 mantissa bits. It is under 0.2% wide, at 1e-6 as at 1.
"""

import numpy as np
import torch
from torch import Tensor

_DROPPED_BITS = 14
BINS = 2 ** (32 - _DROPPED_BITS)


def bin_of(values: Tensor) -> Tensor:
    """Each value's bin. A larger value never has a smaller bin."""
    # Adding zero turns −0.0 into 0.0.
    bits = (values.float() + 0.0).view(torch.int32)
    # Negative floats count down as their bits count up.
    ordered = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
    return (ordered >> _DROPPED_BITS).long() + BINS // 2


def count(index: Tensor, size: int, weights: Tensor | None = None) -> np.ndarray:
    """How often each index below `size` occurs, or the sum of its weights, in float64."""
    totals = torch.bincount(index, None if weights is None else weights.double(), minlength=size)
    return totals.double().cpu().numpy()
