"""Stand-ins for the torch functions that ONNX lacks, or has without the digits that the estimator needs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mmseg_vbll.functional.noise import InverseGammaNoise

# Quadrature's outermost node is at 4.5.
_REACH, _SCORES = 5.0, 1025


def _exp2(x: Tensor) -> Tensor:
    """It would become a general power, which is many times slower."""
    return (x * math.log(2)).exp()


def _log1p(x: Tensor) -> Tensor:
    """It would become log(1 + x), which is 0 at x = 1e-8. The second term is what that sum rounded off."""
    whole = 1 + x
    return whole.log() + (x - (whole - 1)) / whole


def _sigmoid(x: Tensor) -> Tensor:
    """onnxruntime's is off by 1e-7, which is all of a small probability."""
    return 1 / (1 + (-x).clamp(max=80).exp())


def _ndtri(probability: Tensor) -> Tensor:
    """To 3e-5, for probabilities from 1e-30. The polynomial is a fit in 1/(t + 2), with t = √(−2 log p)."""
    tail = torch.minimum(probability, 1 - probability)
    t = (-2 * tail.log()).sqrt()
    u, correction = 1 / (t + 2), torch.zeros_like(t)
    for coefficient in (102.19675, -89.834239, 41.964569, -8.8334457, 4.0790366, 0.026228005):
        correction = correction * u + coefficient
    return (t - correction) * (probability - 0.5).sign()


def _next_below(x: Tensor, lower: Tensor) -> Tensor:
    """`nextafter` towards a lower value, give or take a step."""
    return x - x.abs().clamp(min=1e-30) * 2**-22


def _averages(length: int, bins: int, like: Tensor) -> Tensor:
    index, starts = torch.arange(length), torch.arange(bins)[:, None] * length
    inside = (((index + 1) * bins > starts) & (index * bins < starts + length)).to(like)
    return inside / inside.sum(1, keepdim=True)


def _adaptive_avg_pool2d(maps: Tensor, output_size: int | Sequence[int]) -> Tensor:
    """ONNX pools over windows of one fixed size, and those of a pyramid's bins follow the image's."""
    rows, columns = (output_size, output_size) if isinstance(output_size, int) else output_size
    if rows == columns == 1:
        return maps.mean((2, 3), keepdim=True)
    return _averages(maps.shape[2], rows, maps) @ maps @ _averages(maps.shape[3], columns, maps).T


_STAND_INS: dict[Any, Callable[..., Tensor]] = {
    Tensor.exp2_: _exp2,
    torch.log1p: _log1p,
    torch.sigmoid: _sigmoid,
    torch.special.ndtri: _ndtri,
    Tensor.nextafter: _next_below,
    functional.adaptive_avg_pool2d: _adaptive_avg_pool2d,
}


class PortableFunctions(TorchFunctionMode):
    """A context in which the stand-ins are called."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _STAND_INS.get(func, func)(*args, **(kwargs or {}))


@dataclass(frozen=True)
class TabulatedNoise(InverseGammaNoise):
    """ONNX has no incomplete Gamma function, so log Σ is looked up at evenly spaced normal scores."""

    log_quantiles: Tensor

    @classmethod
    def of(cls, noise: InverseGammaNoise) -> "TabulatedNoise":
        scores = torch.linspace(-_REACH, _REACH, _SCORES).view(-1, *[1] * (noise.shape.ndim - 1))
        return cls(noise.shape, noise.scale, noise.quantile(scores).log())

    def quantile(self, score: Tensor) -> Tensor:
        """For a `score` that varies along its first dimension alone."""
        table = self.log_quantiles.reshape(_SCORES, *self.shape.shape)
        place = (score + _REACH) * ((_SCORES - 1) / (2 * _REACH))
        index = place.flatten().long()
        return torch.lerp(table[index], table[index + 1], place - place.floor()).exp()
