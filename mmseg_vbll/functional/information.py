"""Approximate the mutual information as a sum of one-against-the-rest terms, for logits of any variance.

The information that θ carries about the label is that of Σ, plus that of the weights given Σ. Both come from a
binary model for each class: its own logit, with Σ at quadrature nodes, against a single logit that stands for
all other classes. The margin between the two is solved for, so that the class gets its predictive probability.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from mmseg_vbll.functional.logits import LogitDistribution
from mmseg_vbll.functional.numerics import normal_quadrature, normal_quantile

# A least-squares fit to quadrature. tools/benchmarks/derive_constants.py gets each within 15%, at the same error.
SIGMOID_CONSTANTS = (0.122, 5.45, 0.118, 1.07)
# The rest are hand-chosen, and tools/benchmarks/estimator_accuracy.py measures their joint effect. For equal
# logits these two are up to 25% off, and derive_constants.py prints a closer pair, which would change the maps.
REST_CONSTANTS = (0.45, 1.5)
_NOISE_NODES = 9
_NEWTON_STEPS = 2
# The other classes' two values of Σ lie at ± this normal score. At 1, the widest logits come out 13% low.
_REST_SCORE = 0.75
_SMALLEST = 1e-15


class SmoothedSigmoid:
    """Approximates d ↦ E sigmoid(d + ε) for ε ~ N(0, variance), to 0.002 for variances up to 40.

    Its logit is d − ½·variance·tanh(…), which is exact to first order in the variance, and in both tails.
    """

    def __init__(self, variance: Tensor, constants: Sequence[float] = SIGMOID_CONSTANTS) -> None:
        softening = 0.5 - constants[0] * variance / (variance + constants[1])
        temperature = (1 + softening * variance).sqrt()
        self._half_variance = variance / 2
        self._rate = 2 * softening / (temperature * (temperature + 1))
        self._cubic = constants[2] * variance / (variance + constants[3])

    def __call__(self, margin: Tensor) -> tuple[Tensor, Tensor]:
        """The probability and its derivative."""
        x = (self._rate * margin).clamp(-10, 10)
        bend = self._cubic * x.square()
        shift = torch.tanh(x * (1 + bend))
        probability = torch.sigmoid(margin - self._half_variance * shift).clamp(_SMALLEST**2, 1 - 1e-6)
        logit_slope = 1 - self._half_variance * self._rate * (1 + 3 * bend) * (1 - shift.square())
        return probability, logit_slope.clamp(min=1e-6) * probability * (1 - probability)


def log_sum_exp_variance(
    variance: Tensor, concentration: Tensor, constants: Sequence[float] = REST_CONSTANTS
) -> Tensor:
    """Approximate the variance of the log-sum-exp of independent logits that each have this variance.

    `concentration` is Σ p² for their softmax p, so 1/n for n equal logits. Small noise is averaged, which scales
    the variance by 1/n. With large noise the maximum dominates, which scales it by about 1/√n.
    """
    return variance * concentration ** (1 - constants[0] * variance / (variance + constants[1]))


def _sum_of_others(values: Tensor, is_top: Tensor) -> Tensor:
    # For the top class, sum − own would cancel: 1 + 1e-9 − 1 is 0 in float32.
    rest = values.masked_fill(is_top, 0).sum(1, keepdim=True)
    return torch.where(is_top, rest, values.sum(1, keepdim=True) - values)


def _variance_of_rest(probs: Tensor, rest: Tensor, variance: Tensor, is_top: Tensor) -> Tensor:
    """For each class, the variance of the log-sum-exp of all other logits."""
    squares = _sum_of_others(probs.square(), is_top)
    typical = _sum_of_others(probs.square() * variance, is_top).clamp(min=0) / squares
    return log_sum_exp_variance(typical, squares / rest.square())


def _bernoulli_kl(probability: Tensor, centre: Tensor) -> Tensor:
    """KL between two Bernoullis, in a form that stays accurate when they nearly agree."""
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
    # The other classes get a low and a high Σ, since one value would miss how often their noise is near 0.
    rest_scores, _ = normal_quadrature(2 if logits.noise.is_random else 1, probs)
    coarse = logits.variance(logits.noise.quantile(_REST_SCORE * rest_scores))
    rest_variances = torch.stack([_variance_of_rest(probs, rest, values, is_top) for values in coarse])
    rest_variance = rest_variances.mean(0)
    sigmoid = SmoothedSigmoid(variance + rest_variances[:, None])

    # Solve for the less likely of the two outcomes, whose probability float32 holds precisely.
    target = -(probs.log() - rest.log()).abs()
    both = coarse.mean(0) + rest_variance
    # A starting point for Newton's method. 0.4 is the π/8 of the probit approximation, and 4 is hand-chosen.
    margin = target + both / 2 * torch.tanh(2 * target * (1 + 0.4 * both).sqrt() / (both + 4))
    for _ in range(_NEWTON_STEPS + 1):
        smaller, slope = (values.mean(0) for values in sigmoid(margin))
        centre = (weight * smaller).sum(0)
        margin = margin - (centre.logit() - target) * centre * (1 - centre) / (weight * slope).sum(0)

    about_noise = _bernoulli_kl(smaller, centre)
    first_order = from_weights * slope * (slope / (2 * smaller * (1 - smaller)))

    # Higher orders: as the share of the margin's variance that θ explains nears 1, all entropy is epistemic.
    weight_share = (probs * weight * from_weights).sum((0, 2)) / (probs * weight * variance).sum((0, 2))
    density = (-normal_quantile(smaller).square() / 2).exp() / math.sqrt(2 * math.pi)
    explained = (from_weights + weight_share.nan_to_num() * rest_variance) * (slope / density).square()
    own = torch.where(probs > rest, 1 - smaller, smaller)
    remainder = -own * own.log() - density * (density / (2 * own))
    higher_orders = remainder * (1 - (1 - explained).clamp(min=0).sqrt()).square()
    return (weight * (about_noise + first_order + higher_orders)).sum((0, 2))
