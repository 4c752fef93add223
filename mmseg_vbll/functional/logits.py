"""The distribution of the logits: what a last layer returns, and what bounds and estimators take."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields

from torch import Tensor

from mmseg_vbll.functional.noise import Noise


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
