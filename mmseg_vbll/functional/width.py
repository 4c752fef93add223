"""Set how much of a model's uncertainty is epistemic, and keep the total.

A posterior that counts pixels as independent evidence is far too narrow. To first order, widening it while the
prediction stays as it is multiplies the odds of epistemic to aleatoric uncertainty. So the width is such a factor.
"""

import torch
from torch import Tensor

_LOG2_RANGE, _BISECTIONS = 20.0, 30


def widened(epistemic: Tensor, aleatoric: Tensor, factor: Tensor | float) -> Tensor:
    """The epistemic part of the same total, where the odds are `factor` × √(epistemic / aleatoric).

    The root is there because raw odds vary more from pixel to pixel than those of refitted models do.
    """
    scaled = factor * epistemic.sqrt()
    return (epistemic + aleatoric) * (scaled / (scaled + aleatoric.sqrt()).clamp(min=1e-20))


def fit_width(epistemic: Tensor, aleatoric: Tensor, weights: Tensor, target: float) -> float:
    """The factor at which the weighted mean of `widened` is nearest to `target`. Takes P values each."""
    low, high = -_LOG2_RANGE, _LOG2_RANGE
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        is_short = torch.dot(weights, widened(epistemic, aleatoric, 2**middle)) < target * weights.sum()
        low, high = (middle, high) if is_short else (low, middle)
    return 2**high
