"""The terms of the objective: lower bounds on E log p(y) for each row or pixel, and regularisers for each class.

The paper's bounds have the form μ_y − LSE(μ + offset) − penalty. The offset and the penalty do not involve the
label, so they are computed on the feature map, and `resize` then brings them to the labels' resolution.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributions import Gamma, kl_divergence
from torch.nn.functional import cross_entropy

from mmseg_vbll.functional.logits import LogitDistribution, per_class
from mmseg_vbll.functional.upsampled_softmax import BilinearResize

#: A linear map from N×K×h×w to the labels' N×K×H×W, for any K.
Resize = Callable[[Tensor], Tensor]


def same_size(values: Tensor) -> Tensor:
    return values


def _shifted_log_softmax(mean: Tensor, offset: Tensor, labels: Tensor, resize: Resize) -> Tensor:
    """μ_y − LSE(μ + offset)."""
    if isinstance(resize, BilinearResize):
        return resize.at_labels(mean, labels) - resize.logsumexp(mean + offset)
    label_offset = resize(offset).gather(1, labels[:, None])[:, 0]
    return -cross_entropy(resize(mean + offset), labels, reduction="none") - label_offset


def jensen_bound(logits: LogitDistribution, labels: Tensor, resize: Resize = same_size) -> Tensor:
    """μ_y − LSE(μ + ½(q + Σ)), for a point estimate of Σ."""
    if logits.noise.is_random:
        raise ValueError("The Jensen bound needs a fixed Σ. Use the Knowles–Minka or semi-Monte Carlo bound.")
    return _shifted_log_softmax(logits.mean, logits.variance(logits.noise.mean()) / 2, labels, resize)


def semi_monte_carlo_bound(
    logits: LogitDistribution, labels: Tensor, samples: int = 1, resize: Resize = same_size
) -> Tensor:
    """μ_y − LSE(μ + ½Σ(1 + q)), averaged over reparameterised draws of Σ for each pixel (eq. 35)."""
    offsets = (logits.variance(logits.noise.rsample(logits.mean.shape)) / 2 for _ in range(samples))
    return torch.stack([_shifted_log_softmax(logits.mean, offset, labels, resize) for offset in offsets]).mean(0)


def knowles_minka_bound(
    logits: LogitDistribution, labels: Tensor, alpha: Tensor, resize: Resize = same_size
) -> Tensor:
    """μ_y − LSE(μ + αk) − ½ Σᵢ (E[Σᵢ]/4 − αᵢ + αᵢ² E[1/Σᵢ]) kᵢ, with k = 1 + q (eq. 40).

    It holds for any α, of one value or K. The penalty is 0 if Σ = 2α with certainty.
    """
    if not logits.noise.is_random:
        raise ValueError("The Knowles–Minka bound is for t-VBLL and Het-VBLL. Use the Jensen bound for VBLL.")
    alpha = per_class(alpha, logits.mean)
    k = 1 + logits.weight_variance
    offset = alpha * k
    costs = torch.addcmul(logits.noise.mean(), 4 * alpha.square(), logits.noise.mean_inverse()) * k
    penalty = costs.sum(1, keepdim=True) / 8 - offset.sum(1, keepdim=True) / 2
    return _shifted_log_softmax(logits.mean, offset, labels, resize) - resize(penalty)[:, 0]


def marginal_bound(
    logits: LogitDistribution, labels: Tensor, samples: int = 16, resize: Resize = same_size
) -> Tensor:
    """E_θ log E_ε softmax(z)_y, from one draw of θ and `samples` draws of the logit noise ε.

    With the noise inside the log, a large Σ lowers the cost of a wrong label, so Σ can learn label noise. The
    log of a sample mean is biased low, so this is a lower bound for any number of draws.
    """
    logits = logits.map(resize)
    noise_variance = logits.noise.rsample(logits.mean.shape)
    # The floors keep the square roots' gradients finite at 0.
    weight_std = logits.variance_from_weights(noise_variance).clamp(min=1e-12).sqrt()
    centre = logits.mean + weight_std * torch.randn_like(logits.mean)
    noise = torch.randn(samples, *centre.shape, dtype=centre.dtype, device=centre.device)
    drawn = torch.addcmul(centre, noise_variance.clamp(min=1e-12).sqrt(), noise).log_softmax(2)
    at_labels = drawn.gather(2, labels[:, None].expand(samples, -1, -1, *labels.shape[1:]))[:, :, 0]
    return at_labels.logsumexp(0) - math.log(samples)


def gaussian_kl(
    mean: Tensor, variance: Tensor, log_det: Tensor, prior_variance: Tensor, precision: Tensor | float = 1.0
) -> Tensor:
    """E KL(N(mean, ΣS) ‖ N(0, Σ·diag(prior_variance))), which depends on Σ only through E[1/Σ].

    Args:
        mean: K×D, where D is the number of features plus 1 for the bias.
        variance: the diagonal of S, K×D.
        log_det: log det S, K.
        prior_variance: D.
        precision: E[1/Σ], K; or 1 where Σ does not scale the weights.
    """
    from_mean = precision * (mean.square() / prior_variance).sum(1)
    return (from_mean + (variance / prior_variance + prior_variance.log() - 1).sum(1) - log_det) / 2


def inverse_gamma_kl(shape: Tensor, scale: Tensor, prior_shape: Tensor, prior_scale: Tensor) -> Tensor:
    """KL between inverse Gammas, which is that of their reciprocals."""
    # Validating the arguments would make the host wait for the GPU.
    posterior = Gamma(shape, scale, validate_args=False)
    return kl_divergence(posterior, Gamma(prior_shape, prior_scale, validate_args=False))


def wishart_penalty(log_variance: Tensor, dof: float, wishart_scale: float) -> Tensor:
    """(ν + K + 1)/2 · log Σ + ½ · wishart_scale / Σ: the negative log prior of a point Σ, up to a constant."""
    return ((dof + len(log_variance) + 1) * log_variance + wishart_scale * (-log_variance).exp()) / 2
