"""Replacements for the torch functions that ONNX lacks, or computes too coarsely for the estimator."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mmseg_vbll.functional.logits import InverseGammaNoise

# Quadrature's outermost node is at 4.5.
_MAX_SCORE, _SCORES = 5.0, 1025
# tools/benchmarks/derive_constants.py fits these. The highest power comes first.
NDTRI_COEFFICIENTS = (102.19675, -89.834239, 41.964569, -8.8334457, 4.0790366, 0.026228005)


def _exp2(x: Tensor) -> Tensor:
    """ONNX would use a general power, which is many times slower."""
    return (x * math.log(2)).exp()


def _log1p(x: Tensor) -> Tensor:
    """ONNX would use log(1 + x), which is 0 at x = 1e-8. The second term restores that sum's rounding error."""
    whole = 1 + x
    return whole.log() + (x - (whole - 1)) / whole


def _sigmoid(x: Tensor) -> Tensor:
    """onnxruntime's has an absolute error of 1e-7, which swamps small probabilities."""
    return 1 / (1 + (-x).clamp(max=80).exp())


def polynomial_ndtri(probability: Tensor, coefficients: Sequence[float] = NDTRI_COEFFICIENTS) -> Tensor:
    """Φ⁻¹(p) to 3e-5 for p from 1e-30, by a polynomial in 1/(t + 2), with t = √(−2 log p)."""
    tail = torch.minimum(probability, 1 - probability)
    t = (-2 * tail.log()).sqrt()
    u, correction = 1 / (t + 2), torch.zeros_like(t)
    for coefficient in coefficients:
        correction = correction * u + coefficient
    return (t - correction) * (probability - 0.5).sign()


def _next_below(x: Tensor, lower: Tensor) -> Tensor:
    """`nextafter` towards a lower value, to within a few units in the last place."""
    return x - x.abs().clamp(min=1e-30) * 2**-22


def _pooling_matrix(length: int, bins: int, like: Tensor) -> Tensor:
    index, starts = torch.arange(length), torch.arange(bins)[:, None] * length
    inside = (((index + 1) * bins > starts) & (index * bins < starts + length)).to(like)
    return inside / inside.sum(1, keepdim=True)


def _adaptive_avg_pool2d(maps: Tensor, output_size: int | Sequence[int]) -> Tensor:
    """ONNX only pools over windows of a fixed size, and adaptive windows depend on the input's size."""
    rows, columns = (output_size, output_size) if isinstance(output_size, int) else output_size
    if rows == columns == 1:
        return maps.mean((2, 3), keepdim=True)
    return _pooling_matrix(maps.shape[2], rows, maps) @ maps @ _pooling_matrix(maps.shape[3], columns, maps).T


_REPLACEMENTS: dict[Any, Callable[..., Tensor]] = {
    Tensor.exp2_: _exp2,
    torch.log1p: _log1p,
    torch.sigmoid: _sigmoid,
    torch.special.ndtri: polynomial_ndtri,
    Tensor.nextafter: _next_below,
    functional.adaptive_avg_pool2d: _adaptive_avg_pool2d,
}


class PortableFunctions(TorchFunctionMode):
    """A context in which the replacements are called."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _REPLACEMENTS.get(func, func)(*args, **(kwargs or {}))


@dataclass(frozen=True)
class TabulatedNoise(InverseGammaNoise):
    """ONNX has no incomplete Gamma function, so log Σ is looked up at evenly spaced normal scores."""

    log_quantiles: Tensor

    @classmethod
    def of(cls, noise: InverseGammaNoise) -> "TabulatedNoise":
        scores = torch.linspace(-_MAX_SCORE, _MAX_SCORE, _SCORES).view(-1, *[1] * (noise.shape.ndim - 1))
        return cls(noise.shape, noise.scale, noise.quantile(scores).log())

    def quantile(self, score: Tensor) -> Tensor:
        """For a `score` that varies along its first dimension alone."""
        table = self.log_quantiles.reshape(_SCORES, *self.shape.shape)
        place = (score + _MAX_SCORE) * ((_SCORES - 1) / (2 * _MAX_SCORE))
        index = place.flatten().long()
        return torch.lerp(table[index], table[index + 1], place - place.floor()).exp()
