"""The variational posterior of a last layer: the weights' covariance with a noise model, and their priors."""

from dataclasses import replace
from typing import Any, get_args

import torch
from torch import Tensor, nn

from mmseg_vbll.errors import ConfigError
from mmseg_vbll.functional import LogitDistribution, LogNormalNoise
from mmseg_vbll.functional.numerics import at_least_float32
from mmseg_vbll.layers.covariance import DiagonalCovariance, GaussianWeights, project_in_chunks
from mmseg_vbll.layers.noise_models import (
    InverseGammaNoiseModel,
    LogNormalNoiseModel,
    NoiseModel,
    PointNoiseModel,
)

#: The version of the posterior's entries in a checkpoint.
FORMAT_VERSION = 1
# With fewer features in an image, fusing the projections costs more than it saves.
_MIN_FUSED_FEATURES = 2**16

_DEFAULT_PRIORS = {
    "vbll": dict(prior_scale=1.0, wishart_scale=10.0, dof=1.0),
    "t-vbll": dict(prior_scale=1.0, wishart_scale=10.0, dof=2.0),
    "het-vbll": dict(prior_scale=1.0, noise_prior_scale=0.01),
}
# For standardised targets.
_REGRESSION_PRIORS = {
    "vbll": dict(prior_scale=1.0, wishart_scale=0.01, dof=1.0),
    "t-vbll": dict(prior_scale=1.0, wishart_scale=100.0, dof=2.0),
    "het-vbll": dict(prior_scale=1.0, noise_prior_scale=1.0),
}
VARIANTS = tuple(_DEFAULT_PRIORS)
PRIOR_NAMES = frozenset(name for priors in _DEFAULT_PRIORS.values() for name in priors)


class Posterior(nn.Module):
    """The weights' covariance and a noise model. The mean stays in a plain layer that the caller owns."""

    format_version: Tensor

    def __init__(self, weights: GaussianWeights, noise: NoiseModel) -> None:
        super().__init__()
        self.weights = weights
        self.noise = noise
        self.register_buffer("format_version", torch.tensor(FORMAT_VERSION))

    def forward(self, features: Tensor, mean: Tensor) -> LogitDistribution:
        """The distribution of the logits for N×C or N×C×H×W features, given the plain layer's output."""
        # A feature of 300 has a square that float16 cannot hold.
        with torch.autocast(features.device.type, enabled=False):
            features = at_least_float32(features)
            squares = features.square()
            weight_variance = self.weights.covariance(features, squares)
            return LogitDistribution(at_least_float32(mean), weight_variance, self.noise(features, squares))

    def can_fuse(self, features: Tensor) -> bool:
        """Whether `fused` gives what `forward` does, and sooner: for large maps on a CPU, without gradients."""
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or not features.is_cpu:
            return False
        forms = {type(module.covariance) for module in self.modules() if isinstance(module, GaussianWeights)}
        # A subclass may compute something else.
        is_stock = type(self) is Posterior and type(self.noise) in get_args(NoiseModel)
        return is_stock and forms == {DiagonalCovariance} and features.shape[1:].numel() >= _MIN_FUSED_FEATURES

    def fused(self, features: Tensor, mean_layer: nn.Module) -> LogitDistribution:
        """Do `forward` and the plain layer's product in one pass over N×C×H×W features."""
        with torch.autocast(features.device.type, enabled=False):
            noise, mean, variance = self.noise, _mean_matrix(mean_layer), self.weights.covariance.diagonal()
            if not isinstance(noise, LogNormalNoiseModel):
                mean, variance = project_in_chunks(features, [mean], [variance])
                # These noise models read neither the features nor their squares.
                return LogitDistribution(mean, variance, noise(features, features))
            mean, log_mean, variance, log_variance = project_in_chunks(
                features, [mean, noise.mean], [variance, noise.weights.covariance.diagonal()]
            )
            return LogitDistribution(mean, variance, LogNormalNoise(log_mean, log_variance))

    def kl_terms(
        self, mean_layer: Any, logits: LogitDistribution, mask: Tensor | None = None
    ) -> dict[str, Tensor]:
        """The regularisers of the weights and of the noise. Divide them by |D|.

        Args:
            mean_layer: the plain layer, or anything with its `weight` and `bias`.
            logits: this batch's, over which Het-VBLL averages E[1/Σ].
            mask: how much each row or pixel counts in that average, N or N×H×W.
        """
        with torch.autocast(logits.mean.device.type, enabled=False):
            mean = _mean_matrix(mean_layer)
            precision = _average(logits.noise.mean_inverse(), mask) if logits.noise.is_random else 1.0
            return dict(weights=self._weights_kl(mean, precision), noise=self.noise.kl())

    def _weights_kl(self, mean: Tensor, precision: Any) -> Tensor:
        return self.weights.kl(mean, precision)


class FaithfulPosterior(Posterior):
    """A posterior with the gradients of faithful heteroscedastic regression (appendix D.2).

    The variances see detached features, and the mean's gradient is divided by E[1/Σ], which makes it a Newton
    step. So the mean and the features train as ridge regression would, and a large Σ cannot hide a bad fit.
    """

    def forward(self, features: Tensor, mean: Tensor) -> LogitDistribution:
        outputs = super().forward(features.detach(), mean)
        return replace(outputs, mean=_divide_gradient(outputs.mean, outputs.noise.mean_inverse()))

    def _weights_kl(self, mean: Tensor, precision: Any) -> Tensor:
        # Without this, the prior's gradient would be 100 times too large against the data's at Σ = 0.01.
        return super()._weights_kl(_divide_gradient(mean, precision[:, None]), precision)


def _mean_matrix(layer: Any) -> Tensor:
    """Return the K×D matrix of a linear layer or a 1×1 convolution, with the bias as its last column."""
    return torch.cat([layer.weight.flatten(1), layer.bias[:, None]], dim=1)


def _divide_gradient(values: Tensor, divisor: Tensor) -> Tensor:
    """Return the same values, whose gradient is divided by `divisor`."""
    # The floor keeps 0/0 out of the values where E[1/Σ] underflows.
    return values.detach() + (values - values.detach()) / divisor.detach().clamp(min=1e-12)


def _average(values: Tensor, mask: Tensor | None) -> Tensor:
    """One mean for each class. If the mask is empty, every pixel counts alike."""
    others = [dim for dim in range(values.ndim) if dim != 1]
    if mask is None:
        return values.mean(others)
    mask = mask[:, None].to(values.dtype)
    mask = mask + (mask.sum() == 0)
    return (values * mask).sum(others) / mask.sum()


def _checked_priors(
    variant: str, priors: dict[str, float], table: dict[str, dict[str, float]]
) -> dict[str, float]:
    """Return the variant's defaults from `table`, updated with `priors`."""
    if variant not in table:
        raise ConfigError(f"variant={variant!r} is unknown. Choose from {', '.join(table)}.")
    defaults = table[variant]
    for name, value in priors.items():
        if name not in defaults:
            raise ConfigError(f"{variant} has no `{name}`. Remove it; its priors are {', '.join(defaults)}.")
        least = 1 if (variant, name) == ("t-vbll", "dof") else 0
        if not value > least:
            raise ConfigError(f"{name}={value} is out of range for {variant}. Choose a value above {least}.")
    return defaults | priors


def classification_posterior(
    variant: str,
    in_features: int,
    num_classes: int,
    covariance: str = "diagonal",
    rank: int = 4,
    **priors: float,
) -> Posterior:
    """Build one of the paper's three classifiers. The priors mean what they do in the `vbll` package."""
    priors = _checked_priors(variant, priors, _DEFAULT_PRIORS)

    def weights(scale: float) -> GaussianWeights:
        return GaussianWeights(in_features, num_classes, scale / in_features, covariance, rank)

    if variant == "vbll":
        point = PointNoiseModel(num_classes, priors["dof"], priors["wishart_scale"])
        return Posterior(weights(2 * priors["prior_scale"]), point)
    if variant == "t-vbll":
        shape, scale = priors["dof"], 1 / priors["wishart_scale"]
        inverse_gamma = InverseGammaNoiseModel(num_classes, shape, scale)
        return Posterior(weights(2 * priors["prior_scale"] * (shape - 1) / scale), inverse_gamma)
    return Posterior(weights(priors["prior_scale"]), LogNormalNoiseModel(weights(priors["noise_prior_scale"])))


def regression_posterior(
    variant: str,
    in_features: int,
    out_features: int,
    covariance: str = "diagonal",
    rank: int = 4,
    faithful: bool = False,
    **priors: float,
) -> Posterior:
    """Build one of the paper's three regressors. The priors mean what they do in the `vbll` package."""
    priors = _checked_priors(variant, priors, _REGRESSION_PRIORS)
    if faithful and variant != "het-vbll":
        raise ConfigError(
            f"faithful=True is for noise that depends on the input, which {variant} lacks. Remove it."
        )

    def weights(scale: float) -> GaussianWeights:
        return GaussianWeights(in_features, out_features, scale / in_features, covariance, rank)

    if variant == "vbll":
        point = PointNoiseModel(out_features, priors["dof"], priors["wishart_scale"])
        return Posterior(weights(priors["prior_scale"]), point)
    if variant == "t-vbll":
        inverse_gamma = InverseGammaNoiseModel(out_features, priors["dof"], 1 / priors["wishart_scale"])
        return Posterior(weights(2 * priors["prior_scale"]), inverse_gamma)
    kind = FaithfulPosterior if faithful else Posterior
    return kind(weights(priors["prior_scale"]), LogNormalNoiseModel(weights(priors["noise_prior_scale"])))
