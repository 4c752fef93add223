"""The posterior distributions of Σ, the variance of the noise on each logit.

Every tensor here broadcasts against N×K rows or N×K×H×W maps. The three classes share one interface: E[Σ],
E[1/Σ], E[log Σ], Var Σ / E[Σ]², quantiles and draws. Where Σ is random it also scales the weights' covariance.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from mmseg_vbll.functional.numerics import bounded_exp, gamma_quantile, quick_exp


@dataclass(frozen=True)
class PointNoise:
    """Σ is one number for each class (VBLL)."""

    variance: Tensor

    is_random: ClassVar[bool] = False
    pixel_fields: ClassVar[tuple[str, ...]] = ()

    def mean(self) -> Tensor:
        return self.variance

    def mean_inverse(self) -> Tensor:
        return 1 / self.variance

    def mean_log(self) -> Tensor:
        return self.variance.log()

    def relative_variance(self) -> Tensor:
        return torch.zeros_like(self.variance)

    def quantile(self, score: Tensor) -> Tensor:
        return self.variance + torch.zeros_like(score)

    def rsample(self, size: torch.Size) -> Tensor:
        return self.variance.expand(size)


@dataclass(frozen=True)
class InverseGammaNoise:
    """Σ is inverse Gamma with shape ν > 1 and scale Ψ, one for each class (t-VBLL)."""

    shape: Tensor
    scale: Tensor

    is_random: ClassVar[bool] = True
    pixel_fields: ClassVar[tuple[str, ...]] = ()

    def mean(self) -> Tensor:
        return self.scale / (self.shape - 1)

    def mean_inverse(self) -> Tensor:
        return self.shape / self.scale

    def mean_log(self) -> Tensor:
        return self.scale.log() - self.shape.digamma()

    def relative_variance(self) -> Tensor:
        """1/(ν − 2). It is infinite for ν ≤ 2, where this returns a million."""
        return 1 / (self.shape - 2).clamp(min=1e-6)

    def quantile(self, score: Tensor) -> Tensor:
        """Σ at probability Φ(score)."""
        return self.scale / gamma_quantile(self.shape, -score)

    def rsample(self, size: torch.Size) -> Tensor:
        precision = torch.distributions.Gamma(self.shape, self.scale, validate_args=False)
        return 1 / precision.expand(size).rsample()


@dataclass(frozen=True)
class LogNormalNoise:
    """log Σ is normal with mean a and variance b, which differ from pixel to pixel (Het-VBLL)."""

    log_mean: Tensor
    log_variance: Tensor

    is_random: ClassVar[bool] = True
    pixel_fields: ClassVar[tuple[str, ...]] = ("log_mean", "log_variance")

    def mean(self) -> Tensor:
        return bounded_exp(self.log_mean.add(self.log_variance, alpha=0.5))

    def mean_inverse(self) -> Tensor:
        return bounded_exp(self.log_variance / 2 - self.log_mean)

    def mean_log(self) -> Tensor:
        return self.log_mean

    def relative_variance(self) -> Tensor:
        return quick_exp(self.log_variance.clamp(max=20)) - 1

    def quantile(self, score: Tensor) -> Tensor:
        """Σ at probability Φ(score)."""
        # The floor keeps the square root's gradient finite at b = 0.
        return bounded_exp(self.log_mean + self.log_variance.clamp(min=1e-12).sqrt() * score)

    def rsample(self, size: torch.Size) -> Tensor:
        return self.quantile(torch.randn(size, dtype=self.log_mean.dtype, device=self.log_mean.device))


Noise = PointNoise | InverseGammaNoise | LogNormalNoise
