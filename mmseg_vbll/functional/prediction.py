"""From a logit distribution to probabilities and the three entropies."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from mmseg_vbll.functional.analytic import AnalyticEstimator
from mmseg_vbll.functional.logits import LogitDistribution
from mmseg_vbll.functional.numerics import entropy

#: Takes 1×K×P logits, and returns log probabilities (1×K×P) and epistemic entropy (1×P).
Estimator = Callable[[LogitDistribution], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Prediction:
    """`log_probs` is N×K or N×K×H×W. The entropies lack the K, are in nats, and add up."""

    log_probs: Tensor
    total: Tensor
    aleatoric: Tensor
    epistemic: Tensor

    @property
    def labels(self) -> Tensor:
        return self.log_probs.max(1).indices

    @property
    def confidence(self) -> Tensor:
        """The probability of the predicted class."""
        return self.log_probs.amax(1).exp()


def _split_entropy(log_probs: Tensor, epistemic: Tensor) -> Prediction:
    total = entropy(log_probs).clamp(min=0)
    epistemic = torch.minimum(epistemic.clamp(min=0), total)
    return Prediction(log_probs, total, total - epistemic, epistemic)


@torch.no_grad()
def predict(logits: LogitDistribution, estimator: Estimator | None = None) -> Prediction:
    """total = H[E_θ p_θ], aleatoric = E_θ H[p_θ] and epistemic = total − aleatoric.

    θ is the weights and Σ, and p_θ is the softmax averaged over the logit noise.
    """
    count, classes, *size = logits.mean.shape
    with torch.autocast(logits.mean.device.type, enabled=False):
        flat = logits.map(lambda moment: moment.transpose(0, 1).reshape(1, classes, -1))
        log_probs, epistemic = (estimator or AnalyticEstimator())(flat)
        log_probs = log_probs.reshape(classes, count, *size).transpose(0, 1)
        return _split_entropy(log_probs, epistemic.reshape(count, *size))


def mix_predictions(predictions: Iterable[Prediction]) -> Prediction:
    """An equal mixture. Aleatoric entropies are averaged, so disagreement counts as epistemic.

    Only running sums are kept, so `predictions` may be made one at a time.
    """
    members = iter(predictions)
    first = next(members)
    log_sum, total, epistemic, count = first.log_probs, first.total, first.epistemic, 1
    for member in members:
        log_sum = torch.logaddexp(log_sum, member.log_probs)
        total, epistemic, count = total + member.total, epistemic + member.epistemic, count + 1
    log_probs = log_sum - math.log(count)
    disagreement = (entropy(log_probs) - total / count).clamp(min=0)
    return _split_entropy(log_probs, epistemic / count + disagreement)
