"""Epistemic entropy for logits of any variance, from each class's contest with the rest.

The information that θ carries about the label is that of Σ, plus that of the weights given Σ. Both come
from a two-sided model for each class: its own logit, with Σ at quadrature nodes, against one logit
that stands for all other classes, placed so that the class gets its predictive probability.
"""

import math

import torch
from torch import Tensor

from mmseg_vbll.functional.logits import LogitDistribution
from mmseg_vbll.functional.numerics import normal_quadrature, normal_quantile

_NOISE_NODES = 9
_NEWTON_STEPS = 2
# The rest's two values of Σ lie at ± this normal score. At 1, the widest logits come out 13% low.
_REST_SCORE = 0.75
_SMALLEST = 1e-15


class SmoothedSigmoid:
    """d ↦ E sigmoid(d + ε) for ε ~ N(0, variance), to 0.002.

    The logit of that is d − ½·variance·tanh(…): exact to first order in the variance, and in both tails.
    The four constants are a least-squares fit to quadrature, for variances from 0.1 to 40.
    """

    def __init__(self, variance: Tensor) -> None:
        softening = 0.5 - 0.122 * variance / (variance + 5.45)
        temperature = (1 + softening * variance).sqrt()
        self._half_variance = variance / 2
        self._rate = 2 * softening / (temperature * (temperature + 1))
        self._cubic = 0.118 * variance / (variance + 1.07)

    def __call__(self, margin: Tensor) -> tuple[Tensor, Tensor]:
        """The probability and its derivative."""
        x = (self._rate * margin).clamp(-10, 10)
        bend = self._cubic * x.square()
        pull = torch.tanh(x * (1 + bend))
        probability = torch.sigmoid(margin - self._half_variance * pull).clamp(_SMALLEST**2, 1 - 1e-6)
        logit_slope = 1 - self._half_variance * self._rate * (1 + 3 * bend) * (1 - pull.square())
        return probability, logit_slope.clamp(min=1e-6) * probability * (1 - probability)


def _sum_of_others(values: Tensor, is_top: Tensor) -> Tensor:
    # For the top class, sum − own would cancel: 1 + 1e-9 − 1 is 0 in float32.
    rest = values.masked_fill(is_top, 0).sum(1, keepdim=True)
    return torch.where(is_top, rest, values.sum(1, keepdim=True) - values)


def _variance_of_rest(probs: Tensor, rest: Tensor, variance: Tensor, is_top: Tensor) -> Tensor:
    """The variance of the log-sum-exp of all other logits."""
    squares = _sum_of_others(probs.square(), is_top)
    typical = _sum_of_others(probs.square() * variance, is_top).clamp(min=0) / squares
    # n equal rivals average their noise (1/n) while it is small. Large noise picks one out (about 1/√n).
    return typical * (squares / rest.square()) ** (1 - 0.45 * typical / (typical + 1.5))


def _divergence(probability: Tensor, centre: Tensor) -> Tensor:
    """KL between two Bernoullis, arranged to keep its digits when they nearly agree."""
    change = probability - centre
    own = probability * torch.log1p((change / centre).clamp(min=1e-7 - 1))
    return own + (1 - probability) * torch.log1p(-change / (1 - centre))


def epistemic_entropy(logits: LogitDistribution, probs: Tensor) -> Tensor:
    """The 1×P mutual information of 1×K×P logits whose predictive distribution is `probs`."""
    score, weight = normal_quadrature(_NOISE_NODES if logits.noise.is_random else 1, probs)
    noise_variance = logits.noise.quantile(score)
    variance, from_weights = logits.variance(noise_variance), logits.variance_from_weights(noise_variance)

    probs = probs.clamp(min=_SMALLEST)
    is_top = torch.zeros_like(probs, dtype=torch.bool).scatter(1, probs.argmax(1, keepdim=True), True)
    rest = _sum_of_others(probs, is_top)
    # The rest gets a low and a high Σ of its own: one value misses how often it is nearly certain.
    rest_scores, _ = normal_quadrature(2 if logits.noise.is_random else 1, probs)
    coarse = logits.variance(logits.noise.quantile(_REST_SCORE * rest_scores))
    rest_variances = torch.stack([_variance_of_rest(probs, rest, values, is_top) for values in coarse])
    rest_variance = rest_variances.mean(0)
    sigmoid = SmoothedSigmoid(variance + rest_variances[:, None])

    # Work with the less likely side of each contest, whose probability float32 holds precisely.
    target = -(probs.log() - rest.log()).abs()
    both = coarse.mean(0) + rest_variance
    margin = target + both / 2 * torch.tanh(2 * target * (1 + 0.4 * both).sqrt() / (both + 4))
    for _ in range(_NEWTON_STEPS + 1):
        loser, slope = (values.mean(0) for values in sigmoid(margin))
        centre = (weight * loser).sum(0)
        margin = margin - (centre.logit() - target) * centre * (1 - centre) / (weight * slope).sum(0)

    about_noise = _divergence(loser, centre)
    first_order = from_weights * slope * (slope / (2 * loser * (1 - loser)))

    # Higher orders: as the share ρ of a contest's variance that θ explains nears 1, all entropy is epistemic.
    weight_share = (probs * weight * from_weights).sum((0, 2)) / (probs * weight * variance).sum((0, 2))
    density = (-normal_quantile(loser).square() / 2).exp() / math.sqrt(2 * math.pi)
    explained = (from_weights + weight_share.nan_to_num() * rest_variance) * (slope / density).square()
    own = torch.where(probs > rest, 1 - loser, loser)
    remainder = -own * own.log() - density * (density / (2 * own))
    higher_orders = remainder * (1 - (1 - explained).clamp(min=0).sqrt()).square()
    return (weight * (about_noise + first_order + higher_orders)).sum((0, 2))
