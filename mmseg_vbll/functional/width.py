"""Set how much of a model's uncertainty is epistemic, and keep the total.

A posterior that counts pixels as independent evidence is far too narrow. To first order, widening it while the
prediction stays as it is multiplies the odds of epistemic to aleatoric uncertainty. So the width is such a factor.
"""

import torch
from torch import Tensor

_LOG2_RANGE, _BISECTIONS = 20.0, 30
_TINY = 1e-20


def widened(
    epistemic: Tensor, aleatoric: Tensor, factor: Tensor | float, log_variance: Tensor | None = None
) -> Tensor:
    """The epistemic part of the same total, where the odds are `factor` × √variance / ∛total.

    The variance is the posterior's at each pixel, and by default the raw odds. The powers are those that
    models from disjoint images show: where the total is highest, as on a boundary, they all doubt alike.
    """
    total = epistemic + aleatoric
    if log_variance is None:
        log_variance = epistemic.clamp(min=_TINY).log() - aleatoric.clamp(min=_TINY).log()
    odds = factor * (log_variance / 2 - total.clamp(min=_TINY).log() / 3).exp()
    return total * (odds / (1 + odds))


def fit_width(
    epistemic: Tensor, aleatoric: Tensor, weights: Tensor, share: float, log_variance: Tensor | None = None
) -> float:
    """The factor at which `widened` is that `share` of the weighted total. Takes P values each."""
    low, high, target = -_LOG2_RANGE, _LOG2_RANGE, share * torch.dot(weights, epistemic + aleatoric)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        is_short = torch.dot(weights, widened(epistemic, aleatoric, 2**middle, log_variance)) < target
        low, high = (middle, high) if is_short else (low, middle)
    return 2**high
