"""The regularisers, one value for each class. D is the number of features, plus 1 for the bias."""

from torch import Tensor
from torch.distributions import Gamma, kl_divergence


def gaussian_kl(
    mean: Tensor, variance: Tensor, log_det: Tensor, prior_variance: Tensor, precision: Tensor | float = 1.0
) -> Tensor:
    """E KL(N(mean, ΣS) ‖ N(0, Σ·diag(prior_variance))), which depends on Σ only through E[1/Σ].

    Args:
        mean: K×D.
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
