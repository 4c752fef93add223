"""`functional.quadrature` for a block. Where that has a dimension of nodes or thresholds, this has a loop."""

import triton
import triton.language as tl

from mmseg_vbll.functional import quadrature
from mmseg_vbll.functional.kernels.logits import FIXED, at_node
from mmseg_vbll.functional.kernels.numerics import (
    clamp,
    class_argmax,
    class_index,
    class_max,
    class_sum,
    density_at_quantile,
    log1p,
    logsumexp,
    tanh,
)

# A kernel may read only globals of this type.
_THRESHOLDS, _NEWTON_STEPS = tl.constexpr(quadrature.THRESHOLDS), tl.constexpr(quadrature.NEWTON_STEPS)
_PROBABILITY_NODES = tl.constexpr(quadrature.PROBABILITY_NODES)
_INFORMATION_NODES = tl.constexpr(quadrature.INFORMATION_NODES)
_GUMBEL_STD, _SMALLEST = tl.constexpr(quadrature.GUMBEL_STD), tl.constexpr(quadrature.SMALLEST)
_LOW, _HIGH = tl.constexpr(quadrature.LOW), tl.constexpr(quadrature.HIGH)
_COLUMNS, _ROWS = tl.constexpr(quadrature.COLUMNS), tl.constexpr(quadrature.ROWS)
_SIGMOID, _REST = tl.constexpr(quadrature.SIGMOID_CONSTANTS), tl.constexpr(quadrature.REST_CONSTANTS)


@triton.jit
def _grid_place(place, size):
    """The grid line below a place, and the share of the next one."""
    place = clamp(place, 0.0, size - 1.0)
    # Clamped again as an integer, so that no NaN reads outside the table.
    line = clamp(place.to(tl.int32), 0, size - 2)
    return line, place - line


@triton.jit
def _hazard(margin, variance, log_hazards):
    std = tl.sqrt(variance + _GUMBEL_STD * _GUMBEL_STD)
    beyond_low = margin / std - _LOW
    column, across = _grid_place(beyond_low * ((_COLUMNS - 1) / (_HIGH - _LOW)), _COLUMNS)
    row, down = _grid_place(1 / std * (_ROWS * _GUMBEL_STD) - 1, _ROWS)
    corner = log_hazards + row * _COLUMNS + column
    upper = tl.load(corner) * (1 - across) + tl.load(corner + 1) * across
    lower = tl.load(corner + _COLUMNS) * (1 - across) + tl.load(corner + _COLUMNS + 1) * across
    return tl.exp(upper * (1 - down) + lower * down + tl.minimum(beyond_low, 0.0) * std)


@triton.jit
def predictive_probabilities(logits, rule, log_hazards, real, NOISE: tl.constexpr):
    NODES: tl.constexpr = 1 if NOISE == FIXED else _PROBABILITY_NODES
    mean = logits[0] - class_max(logits[0], real)
    reach = tl.zeros_like(mean)
    for node in range(NODES):
        weight, variance, _ = at_node(logits, rule, node, real, NOISE)
        reach += 2 * weight * tl.sqrt(variance)
    low, high = class_max(mean - reach, real) - 1.5, logsumexp(mean + reach, real) + 2

    # From the highest threshold down. Above it, the hazard is 0 and the maximum's CDF is 1.
    probs, next_hazard, next_below = tl.zeros_like(mean), tl.zeros_like(mean), tl.zeros_like(low) + 1
    for index in range(_THRESHOLDS - 1, -1, -1):
        step = tl.exp(1.3 * tl.log(tl.zeros_like(low) + index / (_THRESHOLDS - 1)))
        margin, above = mean - (low + (high - low) * step), tl.zeros_like(mean)
        for node in range(NODES):
            weight, variance, _ = at_node(logits, rule, node, real, NOISE)
            x = _hazard(margin, variance, log_hazards)
            above += weight * clamp(1 - tl.exp(-x), x - x * x / 2, x)
        hazard = -log1p(-tl.minimum(above, 1 - 1e-7))
        share = tl.maximum(hazard - next_hazard, 1e-36)
        below = tl.where(index > 0, tl.exp(-class_sum(hazard, real)), 0.0)
        probs += (next_below - below) / class_sum(share, real) * share
        next_hazard, next_below = hazard, below
    return probs


@triton.jit
def _smoothed_sigmoid(margin, variance):
    softening = 0.5 - variance * _SIGMOID[0] / (variance + _SIGMOID[1])
    temperature = tl.sqrt(1 + softening * variance)
    rate = 2 * softening / (temperature * (temperature + 1))
    x = clamp(rate * margin, -10.0, 10.0)
    bend = variance * _SIGMOID[2] / (variance + _SIGMOID[3]) * x * x
    shift = tanh(x * (1 + bend))
    probability = clamp(tl.sigmoid(margin - variance / 2 * shift), _SMALLEST * _SMALLEST, 1 - 1e-6)
    logit_slope = 1 - variance / 2 * rate * (1 + 3 * bend) * (1 - shift * shift)
    return probability, tl.maximum(logit_slope, 1e-6) * probability * (1 - probability)


@triton.jit
def _against_rest(margin, variance, low_rest, high_rest):
    """The binary model's probability and its derivative, averaged over the other classes' two variances."""
    low, low_slope = _smoothed_sigmoid(margin, variance + low_rest)
    high, high_slope = _smoothed_sigmoid(margin, variance + high_rest)
    return (low + high) / 2, (low_slope + high_slope) / 2


@triton.jit
def _sum_of_others(values, is_top, real):
    return tl.where(is_top, class_sum(values, real & ~is_top), class_sum(values, real) - values)


@triton.jit
def _variance_of_rest(probs, rest, variance, is_top, real):
    squares = _sum_of_others(probs * probs, is_top, real)
    typical = tl.maximum(_sum_of_others(probs * probs * variance, is_top, real), 0.0) / squares
    power = 1 - typical * _REST[0] / (typical + _REST[1])
    return typical * tl.exp(power * tl.log(squares / (rest * rest)))


@triton.jit
def _bernoulli_kl(probability, centre):
    change = probability - centre
    positive = probability * log1p(tl.maximum(change / centre, 1e-7 - 1))
    return positive + (1 - probability) * log1p(-change / (1 - centre))


@triton.jit
def epistemic_entropy(logits, probs, rule, real, NOISE: tl.constexpr):
    # `rule` has the nodes of the probabilities, then these, and then two for the other classes.
    FIRST: tl.constexpr = 1 if NOISE == FIXED else _PROBABILITY_NODES
    END: tl.constexpr = FIRST + (1 if NOISE == FIXED else _INFORMATION_NODES)
    probs = tl.maximum(probs, _SMALLEST)
    is_top = class_index(probs) == class_argmax(probs, real)
    rest = _sum_of_others(probs, is_top, real)
    low = at_node(logits, rule, END, real, NOISE)[1]
    high = at_node(logits, rule, END + 1, real, NOISE)[1]
    low_rest = _variance_of_rest(probs, rest, low, is_top, real)
    high_rest = _variance_of_rest(probs, rest, high, is_top, real)
    rest_variance = (low_rest + high_rest) / 2

    target = -tl.abs(tl.log(probs) - tl.log(rest))
    both = (low + high) / 2 + rest_variance
    margin = target + both / 2 * tanh(2 * target * tl.sqrt(1 + 0.4 * both) / (both + 4))
    centre, correction = tl.zeros_like(probs), tl.zeros_like(probs)
    for _step in range(_NEWTON_STEPS + 1):
        margin -= correction
        centre, mean_slope = tl.zeros_like(probs), tl.zeros_like(probs)
        for node in range(FIRST, END):
            weight, variance, from_weights = at_node(logits, rule, node, real, NOISE)
            smaller, slope = _against_rest(margin, variance, low_rest, high_rest)
            centre += weight * smaller
            mean_slope += weight * slope
        correction = (tl.log(centre / (1 - centre)) - target) * centre * (1 - centre) / mean_slope

    reducible, whole = tl.zeros_like(probs), tl.zeros_like(probs)
    for node in range(FIRST, END):
        weight, variance, from_weights = at_node(logits, rule, node, real, NOISE)
        reducible += probs * weight * from_weights
        whole += probs * weight * variance
    weight_share = class_sum(reducible, real) / tl.maximum(class_sum(whole, real), 1e-36)

    information = tl.zeros_like(probs)
    for node in range(FIRST, END):
        weight, variance, from_weights = at_node(logits, rule, node, real, NOISE)
        smaller, slope = _against_rest(margin, variance, low_rest, high_rest)
        first_order = from_weights * slope * (slope / (2 * smaller * (1 - smaller)))
        density = density_at_quantile(smaller)
        explained = (from_weights + weight_share * rest_variance) * (slope / density) * (slope / density)
        class_probs = tl.where(probs > rest, 1 - smaller, smaller)
        remainder = -class_probs * tl.log(class_probs) - density * (density / (2 * class_probs))
        growth = 1 - tl.sqrt(tl.maximum(1 - explained, 0.0))
        information += weight * (_bernoulli_kl(smaller, centre) + first_order + remainder * growth * growth)
    return class_sum(information, real)
