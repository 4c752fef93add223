"""E softmax(z) for independent logits of any variance, by one integral over a threshold t.

By the Gumbel-max trick, softmax(z)ᵢ is the probability that zᵢ plus Gumbel noise is the largest. Write
exp(−Λᵢ(t)) for the CDF of that sum, so that the CDF of the maximum is exp(−ΣΛ(t)). The maximum's mass between
two thresholds is shared among the classes in proportion to the change in Λᵢ. At zero variance this is exact.
"""

import functools
import math

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, pad

from mmseg_vbll.functional.logits import LogitDistribution
from mmseg_vbll.functional.numerics import normal_quadrature, one_minus_exp, quick_exp

_THRESHOLDS = 12
_NOISE_NODES = 5
_GUMBEL_STD = math.pi / math.sqrt(6)
# The table's columns are (μ − t)/s and its rows _GUMBEL_STD/s, where s is the sum's standard deviation.
_LOW, _HIGH, _COLUMNS, _ROWS = -10.0, 3.0, 192, 48


@functools.cache
def _log_hazard_table() -> Tensor:
    margin = torch.linspace(_LOW, _HIGH, _COLUMNS, dtype=torch.float64)[:, None]
    score = torch.linspace(-13, 13, 801, dtype=torch.float64)
    density = (-score.square() / 2).softmax(0)
    rows = []
    for row in range(1, _ROWS + 1):
        std = _GUMBEL_STD * _ROWS / row
        logit = margin * std + math.sqrt(max(std**2 - _GUMBEL_STD**2, 0)) * score
        above = -torch.expm1(-logit.exp()) @ density
        rows.append((-torch.log1p(-above.clamp(max=1 - 1e-15))).log())
    return torch.stack(rows)[None, None]


def _hazard(margin: Tensor, variance: Tensor) -> Tensor:
    """Λ(t) of a normal logit, where margin = μ − t."""
    std = (variance + _GUMBEL_STD**2).sqrt()
    beyond_low = margin / std - _LOW
    row = (_ROWS * _GUMBEL_STD / std - 1) / (_ROWS - 1)
    where = torch.stack([beyond_low * (2 / (_HIGH - _LOW)) - 1, (2 * row - 1).expand_as(beyond_low)], dim=-1)
    table = _log_hazard_table().to(margin)
    inside = grid_sample(table, where.reshape(1, 1, -1, 2), padding_mode="border", align_corners=True)
    # Left of the table, log Λ falls one for one with the margin.
    return quick_exp(torch.addcmul(inside.view_as(beyond_low), beyond_low.clamp(max=0), std))


def predictive_probabilities(logits: LogitDistribution) -> Tensor:
    """The predictive distribution of 1×K×P logits."""
    score, weight = normal_quadrature(_NOISE_NODES if logits.noise.is_random else 1, logits.mean)
    variance = logits.variance(logits.noise.quantile(score))
    reach = 2 * (weight * variance.sqrt()).sum(0)
    mean = logits.mean - logits.mean.amax(1, keepdim=True)
    low = (mean - reach).amax(1, keepdim=True) - 1.5
    high = (mean + reach).logsumexp(1, keepdim=True) + 2

    # Closer together at the low end, where the distribution of a maximum is steep.
    steps = torch.linspace(0, 1, _THRESHOLDS).to(mean).view(-1, 1, 1, 1) ** 1.3
    margin = mean - torch.lerp(low, high, steps)
    above = (weight * one_minus_exp(_hazard(margin[:, None], variance))).sum(1)
    hazard = -torch.log1p(-above.clamp(max=1 - 1e-7))

    # The last interval runs to infinity, and the first includes the mass below the grid.
    hazard = pad(hazard, (0, 0, 0, 0, 0, 0, 0, 1))
    share = (hazard[:-1] - hazard[1:]).clamp(min=1e-36)
    below = (-hazard[1:].sum(2, keepdim=True)).exp()
    mass = below - pad(below[:-1], (0, 0, 0, 0, 0, 0, 1, 0))
    return (mass / share.sum(2, keepdim=True) * share).sum(0)
