"""Regression, where the K logits are the outputs themselves: the objective, the predictive and its scaling."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, MixtureSameFamily, Normal, StudentT

from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.functional.logits import InverseGammaNoise, LogitDistribution, PointNoise, per_class
from mmseg_vbll.functional.numerics import normal_quadrature

_MIXTURE_COMPONENTS = 32


def _check_targets(mean: Tensor, targets: Tensor) -> None:
    # N targets against N×1 outputs would broadcast to N×N, and train without complaint.
    if targets.shape != mean.shape:
        raise DataError(
            f"The targets have shape {tuple(targets.shape)}, and the outputs {tuple(mean.shape)}. "
            "Give them the same shape, with a dimension 1 even for one output."
        )


def expected_log_likelihood(outputs: LogitDistribution, targets: Tensor) -> Tensor:
    """E log p(y) = −½ Σᵢ (E[1/Σᵢ](yᵢ − μᵢ)² + E[log 2πΣᵢ] + qᵢ), one value for each row or pixel (eq. 28).

    VBLL's weights are not scaled by Σ, so its last term is q/Σ.
    """
    _check_targets(outputs.mean, targets)
    noise = outputs.noise
    precision = noise.mean_inverse()
    spread = outputs.weight_variance if noise.is_random else outputs.weight_variance * precision
    misfit = precision * (targets - outputs.mean).square()
    return -(misfit + spread + noise.mean_log() + math.log(2 * math.pi)).sum(1) / 2


@dataclass(frozen=True)
class RegressionPrediction:
    """Each tensor is N×K or N×K×H×W. The two variances add up to that of `distribution`.

    Attributes:
        outputs: the layer's output distribution.
        std_scale: a factor on every standard deviation, which broadcasts against the outputs.
    """

    outputs: LogitDistribution
    std_scale: Tensor

    @property
    def mean(self) -> Tensor:
        return self.outputs.mean

    @property
    def aleatoric_variance(self) -> Tensor:
        """E[Σ]."""
        return (self.std_scale.square() * self.outputs.noise.mean()).expand_as(self.mean)

    @property
    def epistemic_variance(self) -> Tensor:
        """The variance of wᵀφ: q for VBLL, and E[Σ]·q otherwise."""
        return self.std_scale.square() * self.outputs.variance_from_weights(self.outputs.noise.mean())

    @property
    def distribution(self) -> Distribution:
        """A normal for VBLL, a Student-t for t-VBLL (eq. 30), and a mixture over Σ for Het-VBLL (eq. 32).

        The mixture takes Σ at Gauss–Hermite nodes where the paper draws it, so it is the same at every call.
        """
        noise = self.outputs.noise

        def std(noise_variance: Tensor) -> Tensor:
            return self.std_scale * self.outputs.variance(noise_variance).sqrt()

        if isinstance(noise, PointNoise):
            return Normal(self.mean, std(noise.variance))
        if isinstance(noise, InverseGammaNoise):
            return StudentT(2 * noise.shape, self.mean, std(noise.scale / noise.shape))
        score, weight = normal_quadrature(_MIXTURE_COMPONENTS, self.mean)
        # The outermost node can underflow to a Σ of 0.
        stds = std(noise.quantile(score).clamp(min=1e-30)).movedim(0, -1)
        shares = Categorical(logits=weight.flatten().log()).expand(self.mean.shape)
        return MixtureSameFamily(shares, Normal(self.mean[..., None], stds))


def predict_regression(outputs: LogitDistribution, std_scale: Tensor | float = 1.0) -> RegressionPrediction:
    """The predictive distribution, with its standard deviations times `std_scale`: one value, or K."""
    scale = torch.as_tensor(std_scale, dtype=outputs.mean.dtype)
    if scale.numel() not in (1, outputs.mean.shape[1]) or not ((scale > 0) & scale.isfinite()).all():
        raise ConfigError(
            f"std_scale={scale.tolist()} does not fit {outputs.mean.shape[1]} outputs. "
            "Give one finite value above 0, or one for each output."
        )
    return RegressionPrediction(outputs, per_class(scale.to(outputs.mean.device), outputs.mean))


@torch.no_grad()
def fit_std_scale(outputs: LogitDistribution, targets: Tensor) -> Tensor:
    """The K factors that give held-out errors unit variance once they are standardised (section 5.1).

    They minimise the Gaussian NLL, and keep the ranking of the uncertainties. NaN marks a missing target.
    """
    _check_targets(outputs.mean, targets)
    squares = (targets - outputs.mean).square() / outputs.variance(outputs.noise.mean())
    scale = squares.transpose(0, 1).flatten(1).nanmean(1).sqrt()
    if not scale.isfinite().all():
        raise DataError("An output has no targets, or an infinite one, so it has no scale. Give finite targets.")
    return scale
