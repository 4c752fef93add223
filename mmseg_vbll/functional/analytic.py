"""The default estimator: a series where the variances are small, and quadrature on the other pixels."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from mmseg_vbll.functional.information import epistemic_entropy
from mmseg_vbll.functional.logits import LogitDistribution
from mmseg_vbll.functional.predictive import predictive_probabilities

# The series holds up to this logit variance, and up to this Var Σ / E[Σ]².
_SERIES_VARIANCE = 0.5
_SERIES_SPREAD = 0.15
# Quadrature holds about 60 values for each logit. This many logits keep that near the cache.
_QUADRATURE_LOGITS = {"cpu": 2**13, "other": 2**19}


def _series(logits: LogitDistribution) -> tuple[Tensor, Tensor, Tensor]:
    """Log probabilities and epistemic entropy to first order in the variances, and where they fail."""
    noise_mean, spread = logits.noise.mean(), logits.noise.relative_variance()
    variance = logits.variance(noise_mean)
    push = variance * (0.5 - logits.mean.softmax(1))
    log_probs = (logits.mean + push).log_softmax(1)
    probs = log_probs.exp()
    # p(1 − p). For the top class, 1 − p is the others' sum, which outlasts p's rounding to 1.
    top = probs > 0.6
    contested = probs * torch.where(top, probs.masked_fill(top, 0).sum(1, keepdim=True), 1 - probs)

    from_weights = logits.variance_from_weights(noise_mean)
    reducible = from_weights + push.square() * spread
    softening = 1 + 4 * variance * contested
    epistemic = (contested * reducible / softening).sum(1) / 2

    # Classes count by how contested they are: a wide logit that is far behind does no harm.
    strain = torch.maximum((variance / _SERIES_VARIANCE).square(), (spread / _SERIES_SPREAD).square())
    # The term for the spread of Σ is off by about v of itself. That matters where it outweighs the weights'.
    strain = torch.maximum(strain, 2 * variance**3 * spread / from_weights.clamp(min=1e-30))
    holds = (contested * strain).sum(1) < contested.sum(1)
    return log_probs, epistemic, ~holds


@functools.cache
def _compiled_series() -> Callable[[LogitDistribution], tuple[Tensor, Tensor, Tensor]]:
    return torch.compile(_series)


@dataclass(frozen=True)
class AnalyticEstimator:
    """Deterministic and free of sampling. The choice of method is made for each pixel alone.

    Attributes:
        compiled: fuse the series with `torch.compile`.
    """

    compiled: bool = False

    def __call__(self, logits: LogitDistribution) -> tuple[Tensor, Tensor]:
        """Log probabilities (N×K×P) and epistemic entropy (N×P) of an N×K×P distribution."""
        log_probs, epistemic, fails = (_compiled_series() if self.compiled else _series)(logits)
        pixels = fails.nonzero()
        if len(pixels) == 0:
            return log_probs, epistemic
        budget = _QUADRATURE_LOGITS["cpu" if log_probs.is_cpu else "other"]
        for chunk in pixels.split(max(1, budget // log_probs.shape[1])):
            row, place = chunk.unbind(1)
            hard = logits.with_moments([moment[row, :, place].T[None].contiguous() for moment in logits.moments()])
            probs = predictive_probabilities(hard)
            log_probs[row, :, place] = probs.clamp(min=1e-36).log().log_softmax(1)[0].T
            epistemic[row, place] = epistemic_entropy(hard, probs)[0]
        return log_probs, epistemic
