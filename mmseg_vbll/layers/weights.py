"""The covariance of the weight posterior. The mean is the plain layer, such as `conv_seg`."""

import torch
from torch import Tensor, nn

from mmseg_vbll.functional import gaussian_kl
from mmseg_vbll.layers.covariance import build_covariance

# Wide, so that the bias can learn the class frequencies.
BIAS_PRIOR_VARIANCE = 100.0


class GaussianWeights(nn.Module):
    """A learned covariance, and the zero-mean isotropic prior of its KL term."""

    prior_variance: Tensor

    def __init__(
        self, in_features: int, out_features: int, prior_variance: float, covariance: str, rank: int
    ) -> None:
        super().__init__()
        # t-VBLL's prior can be 20/C, at which the first steps would only shrink the features.
        start = min(prior_variance, 1 / in_features) / 2
        self.covariance = build_covariance(covariance, in_features, out_features, start, rank)
        prior = torch.tensor([prior_variance] * in_features + [BIAS_PRIOR_VARIANCE])
        self.register_buffer("prior_variance", prior, persistent=False)

    def kl(self, mean: Tensor, precision: Tensor | float = 1.0) -> Tensor:
        """The KL from the prior for a K×D mean, summed over outputs. `precision` is E[1/Σ]."""
        covariance = self.covariance
        return gaussian_kl(mean, covariance.diagonal(), covariance.log_det(), self.prior_variance, precision).sum()
