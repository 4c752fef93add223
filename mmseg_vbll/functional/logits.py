"""The distributions of the logits and of Σ, their noise's variance: what a last layer returns.

The three classes for Σ share one interface: E[Σ], E[1/Σ], E[log Σ], Var Σ / E[Σ]², quantiles and draws. Their
tensors broadcast against N×K rows or N×K×H×W maps. Where Σ is random it also scales the weights' covariance.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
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


@dataclass(frozen=True)
class LogitDistribution:
    """Given Σ, each logit is an independent normal.

    Attributes:
        mean: μ = w̄ᵀφ, N×K or N×K×H×W.
        weight_variance: q = φᵀSφ, of the same shape.
        noise: the distribution of Σ.
    """

    mean: Tensor
    weight_variance: Tensor
    noise: Noise

    def variance_from_weights(self, noise_variance: Tensor) -> Tensor:
        """The part of a logit's variance that more data would remove, given Σ: q or Σq."""
        return self.weight_variance * noise_variance if self.noise.is_random else self.weight_variance

    def variance(self, noise_variance: Tensor) -> Tensor:
        """A logit's total variance, given Σ."""
        return self.variance_from_weights(noise_variance) + noise_variance

    def moments(self) -> list[Tensor]:
        """The tensors that differ from pixel to pixel, each of the shape of `mean`."""
        noise_moments = [getattr(self.noise, name) for name in self.noise.pixel_fields]
        return [self.mean, self.weight_variance, *noise_moments]

    def with_moments(self, moments: Sequence[Tensor]) -> "LogitDistribution":
        """The same noise model with other `moments()`, which may have another number of dimensions."""
        mean, weight_variance, *noise_moments = moments
        noise_fields = dict(zip(self.noise.pixel_fields, noise_moments, strict=True)) or {
            field.name: per_class(getattr(self.noise, field.name), mean) for field in fields(self.noise)
        }
        return LogitDistribution(mean, weight_variance, type(self.noise)(**noise_fields))

    def map(self, function: Callable[[Tensor], Tensor]) -> "LogitDistribution":
        """Resize, crop or select pixels, by applying `function` to each of `moments()`."""
        return self.with_moments([function(moment) for moment in self.moments()])


def per_class(values: Tensor, like: Tensor) -> Tensor:
    """Shape K values, or one, to broadcast along dimension 1 of `like`."""
    return values.reshape(1, -1, *[1] * (like.ndim - 2))
