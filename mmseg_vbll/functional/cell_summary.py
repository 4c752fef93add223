"""Run the estimator on the cells of a feature map, and leave only its steep part to the image's pixels.

Across a class boundary the softmax changes within a cell, so the series is taken at each pixel. What the
estimator gives beyond the series changes slowly. It is found at the cells, and resampled like the moments.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from mmseg_vbll.functional.logits import LogitDistribution
from mmseg_vbll.functional.numerics import LOG2_E, fast_argmax, maybe_compile, quick_exp
from mmseg_vbll.functional.prediction import Estimator, Prediction, with_labels

# Logarithms are in base 2 here, for the reason that `quick_exp` gives.
_BITS = LOG2_E
# The series gets a variance, and a Var Σ / E[Σ]², of at most this. The corrections stand for the rest.
MAX_VARIANCE, MAX_RELATIVE_VARIANCE = 0.5, 1.0
# The estimator's log probabilities stop a little below this.
LEAST_LOG_PROB = -80.0


@dataclass(frozen=True)
class LabelledPrediction(Prediction):
    """A Prediction that stores its labels and their probability, to save searching the classes again."""

    winners: Tensor
    top_probs: Tensor

    @property
    def labels(self) -> Tensor:
        return self.winners

    @property
    def confidence(self) -> Tensor:
        return self.top_probs


@dataclass(frozen=True)
class CellSummary:
    """What a prediction needs of a logit distribution. All of it may be resampled linearly.

    Attributes:
        mean: μ, N×K×H×W like the next three.
        corrected: μ plus what the series lacks of the log probabilities, in bits.
        variance: each logit's variance, in bits.
        from_weights: the part of it that more data would remove.
        typical_variance: `variance` averaged over the classes that contest a cell, N×1×H×W like the rest.
        relative_variance: Var Σ / E[Σ]², averaged likewise.
        log_shrinkage: the log of the epistemic entropy over the series', where that is too high.
        excess: the epistemic entropy less the series', where that is too low.
    """

    mean: Tensor
    corrected: Tensor
    variance: Tensor
    from_weights: Tensor
    typical_variance: Tensor
    relative_variance: Tensor
    log_shrinkage: Tensor
    excess: Tensor

    def moments(self) -> list[Tensor]:
        return [getattr(self, field.name) for field in fields(self)]

    def with_moments(self, moments: Sequence[Tensor]) -> "CellSummary":
        return CellSummary(*moments)

    def predict(self, keep_labels: bool = False, compiled: bool = False) -> Prediction:
        """Return the probabilities and entropies, as `predict` does for a logit distribution."""
        with torch.autocast(self.mean.device.type, enabled=False):
            prediction = LabelledPrediction(*maybe_compile(_pixels, compiled)(self))
            return with_labels(prediction, fast_argmax(self.mean)) if keep_labels else prediction


def _series_epistemic(
    powers: Tensor,
    normaliser: Tensor,
    shift: Tensor,
    from_weights: Tensor,
    variance: Tensor,
    relative_variance: Tensor,
) -> Tensor:
    """Return the series' N×1×… epistemic entropy, with one damping for all classes.

    `powers` / `normaliser` are the probabilities. `shift` is overwritten.
    """
    reducible = torch.addcmul(from_weights, shift.square_(), relative_variance / _BITS**2, out=shift)
    terms = reducible.mul_(powers).mul_(normaliser - powers).sum(1, keepdim=True)
    return terms.div_((normaliser - 1).mul_(variance * (8 / _BITS)).addcmul_(normaliser, normaliser, value=2))


@torch.no_grad()
def summarise(logits: LogitDistribution, estimator: Estimator) -> CellSummary:
    """Run the estimator on an N×K×H×W distribution, and return how its results differ from the series'."""
    with torch.autocast(logits.mean.device.type, enabled=False):
        flat = logits.map(lambda moment: moment.flatten(2).contiguous())
        log_probs, epistemic = estimator(flat)
        noise = flat.noise.mean()
        from_weights = flat.variance_from_weights(noise)
        variance = (from_weights + noise).clamp_(max=MAX_VARIANCE).mul_(_BITS)
        shift = flat.mean.softmax(1).sub_(0.5).mul_(variance)
        # Windows and cells must agree on the constant that a softmax ignores, so the series sets it.
        offset = torch.sub(flat.mean, shift, alpha=1 / _BITS).logsumexp(1, keepdim=True)
        corrected = torch.add(shift, log_probs + offset, alpha=_BITS)
        corrected = torch.where(log_probs > LEAST_LOG_PROB, corrected, flat.mean * _BITS)

        powers = quick_exp(log_probs - log_probs.amax(1, keepdim=True))
        normaliser = powers.sum(1, keepdim=True)
        relative = flat.noise.relative_variance().clamp(max=MAX_RELATIVE_VARIANCE)
        typical = [(powers * values).sum(1, keepdim=True) / normaliser for values in (variance, relative)]
        series, epistemic = (
            _series_epistemic(powers, normaliser, shift, from_weights, *typical),
            epistemic[:, None],
        )
        # The floor stands for float32's precision near a probability of 1.
        shrinkage = ((epistemic + 1e-7) / (series + 1e-7)).clamp_(1e-6, 1)
        corrections = shrinkage.log(), (epistemic - series).clamp_(min=0)
        parts = flat.mean, corrected, variance, from_weights, *typical, *corrections
        return CellSummary(*(part.unflatten(2, logits.mean.shape[2:]) for part in parts))


def _pixels(summary: CellSummary) -> tuple[Tensor, ...]:
    """Return the fields of a `LabelledPrediction`, from a summary that is resampled to the pixels."""
    # This runs on every logit of an image, so it works in place and makes as few passes as it can.
    mean, classes = summary.mean, summary.mean.shape[1]
    shift = torch.add(mean.amax(1, keepdim=True).mul_(-_BITS), mean, alpha=_BITS).exp2_()
    torch.addcmul(mean.new_full((), -0.5), shift, shift.sum(1, keepdim=True).reciprocal_(), out=shift)
    gaps = summary.corrected - shift.mul_(summary.variance)
    gaps -= gaps.amax(1, keepdim=True)

    order = torch.arange(classes, 0, -1, dtype=mean.dtype, device=mean.device).view(-1, 1, 1)
    powers = torch.add(order, gaps, alpha=1e30)
    labels = classes - powers.amax(1).nan_to_num_(classes).long()
    normaliser = torch.exp2(gaps, out=powers).sum(1, keepdim=True)
    series = _series_epistemic(
        powers, normaliser, shift, summary.from_weights, summary.typical_variance, summary.relative_variance
    )
    top, log_normaliser = normaliser[:, 0].reciprocal(), normaliser[:, 0].log()
    total = torch.addcmul(log_normaliser, powers.mul_(gaps).sum(1), top, value=-1 / _BITS)
    epistemic = torch.minimum(torch.addcmul(summary.excess, series, quick_exp(summary.log_shrinkage))[:, 0], total)
    log_probs = torch.add(log_normaliser.neg_()[:, None], gaps, alpha=1 / _BITS, out=gaps)
    return log_probs, total, total - epistemic, epistemic, labels, top
