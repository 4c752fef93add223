"""The predictive probabilities and the mutual information by quadrature, for logits of any variance."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, pad

from mmseg_vbll.functional.logits import LogitDistribution
from mmseg_vbll.functional.numerics import normal_quadrature, normal_quantile, one_minus_exp, quick_exp

THRESHOLDS = 12
PROBABILITY_NODES = 5
GUMBEL_STD = math.pi / math.sqrt(6)
# The table's columns are (μ − t)/s and its rows GUMBEL_STD/s, where s is the sum's standard deviation.
LOW, HIGH, COLUMNS, ROWS = -10.0, 3.0, 192, 48

# A least-squares fit to quadrature. tools/benchmarks/derive_constants.py gets each within 15%, at the same error.
SIGMOID_CONSTANTS = (0.122, 5.45, 0.118, 1.07)
# The rest are hand-chosen, and tools/benchmarks/estimator_accuracy.py measures their joint effect. For equal
# logits these two are up to 25% off, and derive_constants.py prints a closer pair, which would change the maps.
REST_CONSTANTS = (0.45, 1.5)
INFORMATION_NODES = 9
NEWTON_STEPS = 2
# The other classes' two values of Σ lie at ± this normal score. At 1, the widest logits come out 13% low.
REST_SCORE = 0.75
SMALLEST = 1e-15


@functools.cache
def _log_hazard_table() -> Tensor:
    margin = torch.linspace(LOW, HIGH, COLUMNS, dtype=torch.float64)[:, None]
    score = torch.linspace(-13, 13, 801, dtype=torch.float64)
    density = (-score.square() / 2).softmax(0)
    rows = []
    for row in range(1, ROWS + 1):
        std = GUMBEL_STD * ROWS / row
        logit = margin * std + math.sqrt(max(std**2 - GUMBEL_STD**2, 0)) * score
        above = -torch.expm1(-logit.exp()) @ density
        rows.append((-torch.log1p(-above.clamp(max=1 - 1e-15))).log())
    return torch.stack(rows)[None, None]


@functools.cache
def log_hazard_table(device: torch.device, dtype: torch.dtype) -> Tensor:
    """The 1×1×ROWS×COLUMNS table of log Λ, which a GPU keeps."""
    return _log_hazard_table().to(dtype).to(device)


def _hazard(margin: Tensor, variance: Tensor) -> Tensor:
    """Λ(t) of a normal logit, where margin = μ − t."""
    std = (variance + GUMBEL_STD**2).sqrt()
    beyond_low = margin / std - LOW
    row = (ROWS * GUMBEL_STD / std - 1) / (ROWS - 1)
    where = torch.stack([beyond_low * (2 / (HIGH - LOW)) - 1, (2 * row - 1).expand_as(beyond_low)], dim=-1)
    # An ONNX export traces CPU tensors, and its stand-ins must not be kept.
    table = _log_hazard_table().to(margin) if margin.is_cpu else log_hazard_table(margin.device, margin.dtype)
    inside = grid_sample(table, where.reshape(1, 1, -1, 2), padding_mode="border", align_corners=True)
    # Left of the table, log Λ falls one for one with the margin.
    return quick_exp(torch.addcmul(inside.view_as(beyond_low), beyond_low.clamp(max=0), std))


def predictive_probabilities(logits: LogitDistribution) -> Tensor:
    """Return E softmax(z) of 1×K×P logits, by one integral over a threshold t.

    By the Gumbel-max trick, softmax(z)ᵢ is the probability that zᵢ plus Gumbel noise is the largest. Write
    exp(−Λᵢ(t)) for the CDF of that sum, so that the CDF of the maximum is exp(−ΣΛ(t)). The maximum's mass between
    two thresholds is shared among the classes in proportion to the change in Λᵢ. At zero variance this is exact.
    """
    score, weight = normal_quadrature(PROBABILITY_NODES if logits.noise.is_random else 1, logits.mean)
    variance = logits.variance(logits.noise.quantile(score))
    reach = 2 * (weight * variance.sqrt()).sum(0)
    mean = logits.mean - logits.mean.amax(1, keepdim=True)
    low = (mean - reach).amax(1, keepdim=True) - 1.5
    high = (mean + reach).logsumexp(1, keepdim=True) + 2

    # Closer together at the low end, where the distribution of a maximum is steep.
    steps = torch.linspace(0, 1, THRESHOLDS, device=mean.device).to(mean).view(-1, 1, 1, 1) ** 1.3
    margin = mean - torch.lerp(low, high, steps)
    above = (weight * one_minus_exp(_hazard(margin[:, None], variance))).sum(1)
    hazard = -torch.log1p(-above.clamp(max=1 - 1e-7))

    # The last interval runs to infinity, and the first includes the mass below the grid.
    hazard = pad(hazard, (0, 0, 0, 0, 0, 0, 0, 1))
    share = (hazard[:-1] - hazard[1:]).clamp(min=1e-36)
    below = (-hazard[1:].sum(2, keepdim=True)).exp()
    mass = below - pad(below[:-1], (0, 0, 0, 0, 0, 0, 1, 0))
    return (mass / share.sum(2, keepdim=True) * share).sum(0)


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
        probability = torch.sigmoid(margin - self._half_variance * shift).clamp(SMALLEST**2, 1 - 1e-6)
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
    # For the top class, sum − top would cancel: 1 + 1e-9 − 1 is 0 in float32.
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
    positive = probability * torch.log1p((change / centre).clamp(min=1e-7 - 1))
    return positive + (1 - probability) * torch.log1p(-change / (1 - centre))


def epistemic_entropy(logits: LogitDistribution, probs: Tensor) -> Tensor:
    """Approximate the 1×P mutual information of 1×K×P logits whose predictive distribution is `probs`.

    The information that θ carries about the label is that of Σ, plus that of the weights given Σ. Both come from a
    binary model for each class: its own logit, with Σ at quadrature nodes, against a single logit that stands for
    all other classes. The margin between the two is solved for, so that the class gets its predictive probability.
    """
    score, weight = normal_quadrature(INFORMATION_NODES if logits.noise.is_random else 1, probs)
    noise_variance = logits.noise.quantile(score)
    variance, from_weights = logits.variance(noise_variance), logits.variance_from_weights(noise_variance)

    probs = probs.clamp(min=SMALLEST)
    is_top = torch.zeros_like(probs, dtype=torch.bool).scatter(1, probs.argmax(1, keepdim=True), True)
    rest = _sum_of_others(probs, is_top)
    # The other classes get a low and a high Σ, since one value would miss how often their noise is near 0.
    rest_scores, _ = normal_quadrature(2 if logits.noise.is_random else 1, probs)
    coarse = logits.variance(logits.noise.quantile(REST_SCORE * rest_scores))
    rest_variances = torch.stack([_variance_of_rest(probs, rest, values, is_top) for values in coarse])
    rest_variance = rest_variances.mean(0)
    sigmoid = SmoothedSigmoid(variance + rest_variances[:, None])

    # Solve for the less likely of the two outcomes, whose probability float32 holds precisely.
    target = -(probs.log() - rest.log()).abs()
    both = coarse.mean(0) + rest_variance
    # A starting point for Newton's method. 0.4 is the π/8 of the probit approximation, and 4 is hand-chosen.
    margin = target + both / 2 * torch.tanh(2 * target * (1 + 0.4 * both).sqrt() / (both + 4))
    for _ in range(NEWTON_STEPS + 1):
        smaller, slope = (values.mean(0) for values in sigmoid(margin))
        centre = (weight * smaller).sum(0)
        margin = margin - (centre.logit() - target) * centre * (1 - centre) / (weight * slope).sum(0)

    about_noise = _bernoulli_kl(smaller, centre)
    first_order = from_weights * slope * (slope / (2 * smaller * (1 - smaller)))

    # Higher orders: as the share of the margin's variance that θ explains nears 1, all entropy is epistemic.
    weight_share = (probs * weight * from_weights).sum((0, 2)) / (probs * weight * variance).sum((0, 2))
    density = (-normal_quantile(smaller).square() / 2).exp() / math.sqrt(2 * math.pi)
    explained = (from_weights + weight_share.nan_to_num() * rest_variance) * (slope / density).square()
    class_probs = torch.where(probs > rest, 1 - smaller, smaller)
    remainder = -class_probs * class_probs.log() - density * (density / (2 * class_probs))
    higher_orders = remainder * (1 - (1 - explained).clamp(min=0).sqrt()).square()
    return (weight * (about_noise + first_order + higher_orders)).sum((0, 2))
