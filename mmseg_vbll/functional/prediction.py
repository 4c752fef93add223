"""Class probabilities and total, aleatoric and epistemic entropy, from a distribution over logits."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import repeat, starmap

import torch
from torch import Tensor

from mmseg_vbll.functional.analytic import AnalyticEstimator
from mmseg_vbll.functional.logits import LogitDistribution
from mmseg_vbll.functional.numerics import entropy, fast_argmax

#: Takes N×K×P logits, and returns log probabilities (N×K×P) and epistemic entropy (N×P).
Estimator = Callable[[LogitDistribution], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Prediction:
    """`log_probs` is N×K or N×K×H×W. The entropies are N or N×H×W, in nats; total is the others' sum."""

    log_probs: Tensor
    total: Tensor
    aleatoric: Tensor
    epistemic: Tensor

    @property
    def labels(self) -> Tensor:
        return fast_argmax(self.log_probs)

    @property
    def confidence(self) -> Tensor:
        """The probability of the predicted class."""
        return self.log_probs.amax(1).exp()


def _split_entropy(log_probs: Tensor, epistemic: Tensor) -> Prediction:
    total = entropy(log_probs).clamp(min=0)
    epistemic = torch.minimum(epistemic.clamp(min=0), total)
    return Prediction(log_probs, total, total - epistemic, epistemic)


def _swap_to_top(log_probs: Tensor, chosen: Tensor) -> Tensor:
    """Swap the largest probability with that of `chosen`. The entropy stays as it is."""
    largest, holder = log_probs.amax(1, keepdim=True), fast_argmax(log_probs)[:, None]
    # Just below, so that a tie goes to `chosen` too.
    demoted = torch.minimum(log_probs.gather(1, chosen), largest.nextafter(largest - 1))
    return log_probs.scatter(1, holder, demoted).scatter(1, chosen, largest)


def with_labels(prediction: Prediction, labels: Tensor) -> Prediction:
    """The same prediction, in which each of `labels` has swapped probabilities with the most probable class."""
    log_probs = _swap_to_top(prediction.log_probs, labels[:, None])
    return Prediction(log_probs, prediction.total, prediction.aleatoric, prediction.epistemic)


def with_temperature(prediction: Prediction, temperature: float) -> Prediction:
    """Divide the log probabilities by `temperature`. The same share of the entropy stays epistemic."""
    log_probs = (prediction.log_probs / temperature).log_softmax(1)
    share = prediction.epistemic / prediction.total.clamp(min=1e-20)
    return _split_entropy(log_probs, share * entropy(log_probs))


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
        # Sums over the classes are fast only if the pixels are the last dimension.
        flat = logits.map(lambda moment: moment.flatten(2) if size else moment.T[None].contiguous())
        log_probs, epistemic = (estimator or AnalyticEstimator())(flat)
        if keep_labels:
            log_probs = _swap_to_top(log_probs, fast_argmax(flat.mean)[:, None])
        log_probs = log_probs.reshape(count, classes, *size) if size else log_probs[0].T
        return _split_entropy(log_probs, epistemic.reshape(count, *size))


def _mixture_terms(member: Prediction, weight: Tensor | float | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A member's log probabilities and its total and epistemic entropies, weighted; and the weight."""
    if weight is None:
        return member.log_probs, member.total, member.epistemic, member.total.new_ones(())
    # The floor keeps the log of a zero weight finite.
    weight = (member.total.new_ones(()) * weight).clamp(min=1e-30)
    log_weight = weight.log().expand_as(member.total)[:, None]
    return member.log_probs + log_weight, weight * member.total, weight * member.epistemic, weight


def mix_predictions(
    predictions: Iterable[Prediction], weights: Iterable[Tensor | float] | None = None
) -> Prediction:
    """The mixture of predictions. Aleatoric entropy is their weighted mean, so disagreement counts as epistemic.

    Args:
        predictions: only running sums are kept, so these may be generated one at a time.
        weights: one for each prediction, equal by default. Each is non-negative, and a number or a tensor that
            broadcasts against the entropies. They need not sum to 1.
    """
    pairs = zip(predictions, repeat(None) if weights is None else weights, strict=weights is not None)
    terms = starmap(_mixture_terms, pairs)
    log_sum, total, epistemic, weight_sum = next(terms)
    for member_log_probs, member_total, member_epistemic, weight in terms:
        log_sum = torch.logaddexp(log_sum, member_log_probs)
        total, epistemic, weight_sum = total + member_total, epistemic + member_epistemic, weight_sum + weight
    log_probs = log_sum - weight_sum.log().expand_as(total)[:, None]
    disagreement = (entropy(log_probs) - total / weight_sum).clamp(min=0)
    return _split_entropy(log_probs, epistemic / weight_sum + disagreement)
