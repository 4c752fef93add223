"""From a logit distribution to probabilities and the three entropies."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from mmseg_vbll.functional.analytic import AnalyticEstimator
from mmseg_vbll.functional.logits import LogitDistribution
from mmseg_vbll.functional.numerics import entropy, winner

#: Takes N×K×P logits, and returns log probabilities (N×K×P) and epistemic entropy (N×P).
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
        return winner(self.log_probs)

    @property
    def confidence(self) -> Tensor:
        """The probability of the predicted class."""
        return self.log_probs.amax(1).exp()


def _split_entropy(log_probs: Tensor, epistemic: Tensor) -> Prediction:
    total = entropy(log_probs).clamp(min=0)
    epistemic = torch.minimum(epistemic.clamp(min=0), total)
    return Prediction(log_probs, total, total - epistemic, epistemic)


def _with_winner(log_probs: Tensor, chosen: Tensor) -> Tensor:
    """Swap the largest probability with that of `chosen`. The entropy stays as it is."""
    largest, holder = log_probs.amax(1, keepdim=True), winner(log_probs)[:, None]
    # Just below, so that a tie goes to `chosen` too.
    own = torch.minimum(log_probs.gather(1, chosen), largest.nextafter(largest - 1))
    return log_probs.scatter(1, holder, own).scatter(1, chosen, largest)


@torch.no_grad()
def predict(
    logits: LogitDistribution, estimator: Estimator | None = None, keep_labels: bool = False
) -> Prediction:
    """total = H[E_θ p_θ], aleatoric = E_θ H[p_θ] and epistemic = total − aleatoric.

    θ is the weights and Σ, and p_θ is the softmax averaged over the logit noise. Unequal variances can
    change which class wins a near tie. With `keep_labels`, the class with the largest mean always wins.
    """
    count, classes, *size = logits.mean.shape
    with torch.autocast(logits.mean.device.type, enabled=False):
        # Sums over the classes are quick only where the pixels come after them.
        flat = logits.map(lambda moment: moment.flatten(2) if size else moment.T[None].contiguous())
        log_probs, epistemic = (estimator or AnalyticEstimator())(flat)
        if keep_labels:
            log_probs = _with_winner(log_probs, winner(flat.mean)[:, None])
        log_probs = log_probs.reshape(count, classes, *size) if size else log_probs[0].T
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
