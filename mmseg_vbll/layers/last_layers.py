"""Standalone Bayesian last layers, for use without mmseg."""

from typing import Any

from torch import Tensor, nn

from mmseg_vbll.functional import LogitDistribution
from mmseg_vbll.layers.posterior import Posterior, classification_posterior, regression_posterior


class _LastLayer(nn.Module):
    mean: nn.Linear
    posterior: Posterior

    def forward(self, features: Tensor) -> LogitDistribution:
        """Return the distribution of the outputs for N×C rows or N×C×H×W maps."""
        return self.posterior(features, self.mean(features.movedim(1, -1)).movedim(-1, 1))

    def kl_terms(self, logits: LogitDistribution, mask: Tensor | None = None) -> dict[str, Tensor]:
        """The KL terms, given this batch's logits and a mask of the labelled ones. Divide them by |D|."""
        return self.posterior.kl_terms(self.mean, logits, mask)


class VBLLClassifier(_LastLayer):
    """Replaces `nn.Linear` or a 1×1 convolution, and returns a distribution over the logits.

    Args:
        in_features: C.
        num_classes: K.
        variant: 'vbll', 't-vbll' or 'het-vbll'.
        **settings: `covariance`, `rank` and the variant's priors.
    """

    def __init__(self, in_features: int, num_classes: int, variant: str = "het-vbll", **settings: Any) -> None:
        super().__init__()
        self.mean = nn.Linear(in_features, num_classes)
        self.posterior = classification_posterior(variant, in_features, num_classes, **settings)


class VBLLRegressor(_LastLayer):
    """A Bayesian last layer for regression. The default priors suit standardised targets.

    Args:
        in_features: C.
        out_features: K.
        variant: 'vbll', 't-vbll' or 'het-vbll'.
        **settings: `covariance`, `rank`, the variant's priors, and for Het-VBLL `faithful`.
    """

    def __init__(self, in_features: int, out_features: int, variant: str = "het-vbll", **settings: Any) -> None:
        super().__init__()
        self.mean = nn.Linear(in_features, out_features)
        self.posterior = regression_posterior(variant, in_features, out_features, **settings)
