"""The three ways to learn Σ. Each returns the distribution of Σ given the features, and has a KL term."""

import math

import torch
from torch import Tensor, nn

from mmseg_vbll.functional import (
    InverseGammaNoise,
    LogNormalNoise,
    PointNoise,
    inverse_gamma_kl,
    wishart_penalty,
)
from mmseg_vbll.functional.logits import per_class
from mmseg_vbll.layers.covariance import GaussianWeights, project


class PointNoiseModel(nn.Module):
    """VBLL: one Σ for each output, with a Wishart prior on its inverse."""

    def __init__(self, out_features: int, dof: float, wishart_scale: float) -> None:
        super().__init__()
        self.dof, self.wishart_scale = dof, wishart_scale
        self.log_variance = nn.Parameter(torch.full((out_features,), math.log(0.1)))

    def forward(self, features: Tensor, squares: Tensor) -> PointNoise:
        return PointNoise(per_class(self.log_variance.exp(), features))

    def kl(self) -> Tensor:
        return wishart_penalty(self.log_variance, self.dof, self.wishart_scale).sum()


class InverseGammaNoiseModel(nn.Module):
    """t-VBLL: an inverse Gamma posterior on each output's Σ, which starts at the prior."""

    prior: Tensor

    def __init__(self, out_features: int, shape: float, scale: float) -> None:
        super().__init__()
        self.log_excess_shape = nn.Parameter(torch.full((out_features,), math.log(shape - 1)))
        self.log_mean = nn.Parameter(torch.full((out_features,), math.log(scale / (shape - 1))))
        self.register_buffer("prior", torch.tensor([shape, scale], dtype=torch.float32), persistent=False)

    def shape_and_scale(self) -> tuple[Tensor, Tensor]:
        """ν and Ψ. The parameters are ν − 1 and E[Σ], so that the variance of Σ can shrink at a fixed mean."""
        excess = self.log_excess_shape.exp()
        return 1 + excess, excess * self.log_mean.exp()

    def forward(self, features: Tensor, squares: Tensor) -> InverseGammaNoise:
        return InverseGammaNoise(*(per_class(values, features) for values in self.shape_and_scale()))

    def kl(self) -> Tensor:
        return inverse_gamma_kl(*self.shape_and_scale(), self.prior[0], self.prior[1]).sum()


class LogNormalNoiseModel(nn.Module):
    """Het-VBLL: log Σ = mᵀφ, with a Gaussian posterior on m."""

    def __init__(self, weights: GaussianWeights) -> None:
        super().__init__()
        self.weights = weights
        self.mean = nn.Parameter(torch.zeros_like(weights.covariance.log_std))

    def forward(self, features: Tensor, squares: Tensor) -> LogNormalNoise:
        return LogNormalNoise(project(features, self.mean), self.weights.covariance(features, squares))

    def kl(self) -> Tensor:
        return self.weights.kl(self.mean)


NoiseModel = PointNoiseModel | InverseGammaNoiseModel | LogNormalNoiseModel
