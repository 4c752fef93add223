"""The bounds as modules, so that α can be a parameter. Each returns one value for each row or pixel."""

import torch
from torch import Tensor, nn

from mmseg_vbll.errors import ConfigError
from mmseg_vbll.functional import (
    LogitDistribution,
    jensen_bound,
    knowles_minka_bound,
    marginal_bound,
    semi_monte_carlo_bound,
)
from mmseg_vbll.functional.bounds import Resize, same_size


def _checked_samples(samples: int) -> int:
    if samples < 1:
        raise ConfigError(f"samples={samples} is too few. Choose 1 or more.")
    return samples


class JensenBound(nn.Module):
    """The bound of VBLL."""

    def forward(self, logits: LogitDistribution, labels: Tensor, resize: Resize = same_size) -> Tensor:
        return jensen_bound(logits, labels, resize)


class SemiMonteCarloBound(nn.Module):
    """A bound for t-VBLL and Het-VBLL that draws Σ `samples` times for each pixel."""

    def __init__(self, samples: int = 1) -> None:
        super().__init__()
        self.samples = _checked_samples(samples)

    def forward(self, logits: LogitDistribution, labels: Tensor, resize: Resize = same_size) -> Tensor:
        return semi_monte_carlo_bound(logits, labels, self.samples, resize)


class KnowlesMinkaBound(nn.Module):
    """The sampling-free bound for t-VBLL and Het-VBLL.

    Args:
        alpha: one value for all classes, or a list with one for each.
        learn_alpha: whether to learn α from that value, or keep it fixed.
    """

    def __init__(self, alpha: float | list[float] = 0.1, learn_alpha: bool = True) -> None:
        super().__init__()
        values = torch.tensor(alpha, dtype=torch.float32).reshape(-1)
        if learn_alpha:
            self.alpha: Tensor = nn.Parameter(values)
        else:
            # Left out of checkpoints, which would otherwise override the value asked for.
            self.register_buffer("alpha", values, persistent=False)

    def forward(self, logits: LogitDistribution, labels: Tensor, resize: Resize = same_size) -> Tensor:
        return knowles_minka_bound(logits, labels, self.alpha, resize)


class MarginalBound(nn.Module):
    """A bound for every variant that averages over `samples` draws of the logit noise inside the log."""

    def __init__(self, samples: int = 16) -> None:
        super().__init__()
        self.samples = _checked_samples(samples)

    def forward(self, logits: LogitDistribution, labels: Tensor, resize: Resize = same_size) -> Tensor:
        return marginal_bound(logits, labels, self.samples, resize)
