"""The covariance S of each output's weights, diagonal, low-rank or dense, and its prior.

S covers D = C + 1 values, the last being the bias. Every form is diag(σ)·R·diag(σ) with R near the
identity at first, so that one learning rate suits the correlations whatever the size of σ.
"""

import itertools
import math

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, linear
from torch.utils.checkpoint import checkpoint

from mmseg_vbll.errors import ConfigError
from mmseg_vbll.functional import gaussian_kl

# Wide, so that the bias can learn the class frequencies.
_BIAS_PRIOR_VARIANCE = 100.0
# Features in one chunk, which then stays in a CPU's cache with its squares.
_CHUNK_FEATURES = 2**18


def project(features: Tensor, weight: Tensor) -> Tensor:
    """Multiply N×C rows or N×C×H×W maps, and a constant 1, by a K×D matrix."""
    if features.ndim == 4 and features.is_cpu:
        return conv2d(features, weight[:, :-1, None, None], weight[:, -1].contiguous())
    # By default cuDNN rounds a convolution's inputs to TF32, with three digits. A matrix product keeps float32.
    return linear(features.movedim(1, -1), weight[:, :-1], weight[:, -1]).movedim(-1, 1)


def project_in_chunks(
    features: Tensor, linear_weights: list[Tensor], square_weights: list[Tensor]
) -> list[Tensor]:
    """`project` N×C×H×W features by some K×D matrices, and their squares by others, reading the features once.

    Returns an N×K×H×W map for each matrix, in the matrices' dtype. It supports no gradients.
    """
    count, channels, *size = features.shape
    first, second, pixels = torch.cat(linear_weights), torch.cat(square_weights), features.flatten(2)
    products = first.new_empty(count, len(first) + len(second), pixels.shape[2])
    step = max(1, _CHUNK_FEATURES // channels)
    for image, start in itertools.product(range(count), range(0, pixels.shape[2], step)):
        chunk, out = (
            pixels[image, :, start : start + step].to(first.dtype),
            products[image, :, start : start + step],
        )
        torch.mm(first[:, :-1], chunk, out=out[: len(first)])
        torch.mm(second[:, :-1], chunk * chunk, out=out[len(first) :])
    products += torch.cat([first[:, -1:], second[:, -1:]])
    return list(products.unflatten(2, size).split(len(linear_weights[0]), dim=1))


class DiagonalCovariance(nn.Module):
    """S = diag(σ²)."""

    def __init__(self, in_features: int, out_features: int, variance: float) -> None:
        super().__init__()
        self.log_std = nn.Parameter(torch.full((out_features, in_features + 1), math.log(variance) / 2))

    def forward(self, features: Tensor, squares: Tensor) -> Tensor:
        """φᵀSφ for each output. `squares` is φ², which Het-VBLL's two covariances share."""
        return project(squares, (2 * self.log_std).exp())

    def diagonal(self) -> Tensor:
        """The diagonal of S, K×D."""
        return (2 * self.log_std).exp()

    def log_det(self) -> Tensor:
        """log det S for each output."""
        return 2 * self.log_std.sum(1)


class LowRankCovariance(DiagonalCovariance):
    """S = diag(σ)(I + UᵀU)diag(σ), with U of shape rank×D."""

    def __init__(self, in_features: int, out_features: int, variance: float, rank: int) -> None:
        super().__init__(in_features, out_features, variance)
        # Zero would be a saddle point.
        self.factor = nn.Parameter(0.01 * torch.randn(out_features, rank, in_features + 1))

    def forward(self, features: Tensor, squares: Tensor) -> Tensor:
        scaled = self.factor * self.log_std.exp()[:, None]
        along_factors = project(features, scaled.flatten(0, 1)).unflatten(1, scaled.shape[:2])
        return super().forward(features, squares) + along_factors.square().sum(2)

    def diagonal(self) -> Tensor:
        return super().diagonal() * (1 + self.factor.square().sum(1))

    def log_det(self) -> Tensor:
        identity = torch.eye(self.factor.shape[1], device=self.factor.device)
        # The `_ex` form skips an error check that would make the host wait for the GPU.
        root = torch.linalg.cholesky_ex(identity + self.factor @ self.factor.mT).L
        return super().log_det() + 2 * root.diagonal(dim1=1, dim2=2).log().sum(1)


class DenseCovariance(DiagonalCovariance):
    """S = RᵀR, where R = (I + U)diag(σ) and U is strictly upper triangular."""

    def __init__(self, in_features: int, out_features: int, variance: float) -> None:
        super().__init__(in_features, out_features, variance)
        self.upper = nn.Parameter(torch.zeros(out_features, in_features + 1, in_features + 1))

    def _root(self) -> Tensor:
        # Dividing by √D makes a step on all of U move φᵀSφ about as much as a step on σ.
        size = self.upper.shape[1]
        unit = torch.eye(size, device=self.upper.device) + self.upper.triu(1) / math.sqrt(size)
        return unit * self.log_std.exp()[:, None]

    def forward(self, features: Tensor, squares: Tensor) -> Tensor:
        roots = self._root()
        if len(roots) == 1:  # nothing to save, and `torch.func` cannot pass a checkpoint
            return _squared_length(features, roots[0])[:, None]
        # One output at a time, recomputed in the backward pass: storing them all takes pixels × K × C values.
        lengths = [checkpoint(_squared_length, features, root, use_reentrant=False) for root in roots]
        return torch.stack(lengths, dim=1)

    def diagonal(self) -> Tensor:
        return self._root().square().sum(1)


def _squared_length(features: Tensor, root: Tensor) -> Tensor:
    return project(features, root).square().sum(1)


def _build_covariance(
    form: str, in_features: int, out_features: int, variance: float, rank: int
) -> DiagonalCovariance:
    """A covariance that starts at `variance`·I."""
    if form == "diagonal":
        return DiagonalCovariance(in_features, out_features, variance)
    if form == "dense":
        return DenseCovariance(in_features, out_features, variance)
    if form != "lowrank":
        raise ConfigError(f"covariance={form!r} is unknown. Choose 'diagonal', 'lowrank' or 'dense'.")
    if not 1 <= rank <= in_features:
        raise ConfigError(f"rank={rank} does not fit {in_features} features. Choose 1 to {in_features}.")
    return LowRankCovariance(in_features, out_features, variance, rank)


class GaussianWeights(nn.Module):
    """A learned covariance, and the zero-mean isotropic prior of its KL term. The mean is the plain layer."""

    prior_variance: Tensor

    def __init__(
        self, in_features: int, out_features: int, prior_variance: float, covariance: str, rank: int
    ) -> None:
        super().__init__()
        # t-VBLL's prior can be 20/C, at which the first steps would only shrink the features.
        start = min(prior_variance, 1 / in_features) / 2
        self.covariance = _build_covariance(covariance, in_features, out_features, start, rank)
        prior = torch.tensor([prior_variance] * in_features + [_BIAS_PRIOR_VARIANCE])
        self.register_buffer("prior_variance", prior, persistent=False)

    def kl(self, mean: Tensor, precision: Tensor | float = 1.0) -> Tensor:
        """The KL from the prior for a K×D mean, summed over outputs. `precision` is E[1/Σ]."""
        covariance = self.covariance
        return gaussian_kl(mean, covariance.diagonal(), covariance.log_det(), self.prior_variance, precision).sum()
