"""Histograms that cover every float32 with the same relative width, so that no range has to be chosen.

A bin is a float's sign, exponent and first 9 mantissa bits. It is under 0.2% wide, at 1e-6 as at 1.
"""

import torch
from torch import Tensor

_DROPPED_BITS = 14
BINS = 2 ** (32 - _DROPPED_BITS)


def bin_of(values: Tensor) -> Tensor:
    """Each value's bin, as int32. A larger value never has a smaller bin."""
    # Adding zero turns −0.0 into 0.0.
    bits = (values.float() + 0.0).view(torch.int32).bitwise_right_shift_(_DROPPED_BITS)
    # Negative floats count down as their bits count up.
    return bits.bitwise_xor_((bits >> 31).bitwise_and_(BINS // 2 - 1)).add_(BINS // 2)
