"""An out-of-distribution score, from the Mahalanobis distance of a pixel's features to the training pixels'.

φᵀSφ is no such score, because ReLU features shrink on unknown objects. So the features are scaled to unit length.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate

from mmseg_vbll.functional.numerics import at_least_float32, entropy

# The number of principal components. All other directions share one variance, which makes the distance cheap.
_DIRECTIONS = 64
# Added to every variance, as a share of their mean, so that a dead channel cannot dominate.
_RIDGE = 0.02
_TINY = 1e-6


def _mean_and_std(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    mean = weights @ values
    return mean, (weights @ (values - mean).square()).sqrt().clamp(min=_TINY)


class _Distance(nn.Module):
    """The log of the squared Mahalanobis distance of unit-length features, under probabilistic PCA."""

    centre: Tensor
    directions: Tensor
    precisions: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        rank = min(_DIRECTIONS, width - 1)
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("directions", torch.zeros(width, rank))
        self.register_buffer("precisions", torch.ones(rank + 1))

    def fit(self, rows: Tensor, weights: Tensor) -> None:
        unit = rows / rows.norm(dim=1, keepdim=True).clamp(min=_TINY)
        self.centre.copy_(weights @ unit)
        spread = (unit - self.centre) * weights[:, None].sqrt()
        # On the CPU, since MPS has no float64.
        variances, directions = torch.linalg.eigh((spread.T @ spread).cpu().double())
        variances = variances + _RIDGE * variances.mean() + _TINY**2
        others = len(variances) - self.directions.shape[1]
        self.directions.copy_(directions[:, others:].to(rows.dtype))
        kept = torch.cat([variances[:others].mean()[None], variances[others:]])
        self.precisions.copy_((1 / kept).to(rows.dtype))

    def forward(self, rows: Tensor) -> Tensor:
        """One value for each of …×C rows. Scaling the projections, not the rows, saves two passes."""
        rows = at_least_float32(rows)
        length = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
        scale = 1 / length.clamp(min=_TINY)
        squares = torch.addcmul(-self.centre @ self.directions, rows @ self.directions, scale).square()
        along_centre = 2 * (rows @ self.centre) * scale[..., 0]
        squared_distance = (length * scale).square()[..., 0] - along_centre + self.centre.square().sum()
        rest = (squared_distance - squares.sum(-1)).clamp(min=0)
        return (squares @ self.precisions[1:] + rest * self.precisions[0]).clamp(min=_TINY).log()


class Novelty(nn.Module):
    """A sum of feature distances and the mean logits' entropy, standardised over the training pixels.

    The last layer's distance, the backbone's and the entropy have equal weights. The distances alone mostly
    measure how textured a pixel's class is, and the entropy alone marks every boundary.

    Args:
        widths: the channels of the last layer's features, and then of each backbone level.
    """

    fitted: Tensor
    weights: Tensor
    offset: Tensor

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.widths = list(widths)
        self.distances = nn.ModuleList(map(_Distance, widths))
        self.register_buffer("fitted", torch.tensor(False))
        self.register_buffer("weights", torch.zeros(len(widths) + 1))
        self.register_buffer("offset", torch.zeros(()))
        self._is_fitted: bool | None = None

    @property
    def is_fitted(self) -> bool:
        """`fitted`, read once, since each read waits for the device."""
        if self._is_fitted is None:
            self._is_fitted = bool(self.fitted)
        return self._is_fitted

    def train(self, mode: bool = True) -> "Novelty":
        # In training, another process may have written to the buffers.
        self._is_fitted = None
        return super().train(mode)

    def _load_from_state_dict(self, *args: Any) -> None:
        self._is_fitted = None
        super()._load_from_state_dict(*args)

    @torch.no_grad()
    def fit(self, rows: Tensor, logits: Tensor, weights: Tensor) -> None:
        """Fit to P training pixels, given their concatenated features, their logits and their sample weights."""
        weights = weights / weights.sum()
        parts = []
        for distance, part in zip(self.distances, rows.split(self.widths, dim=1), strict=True):
            assert isinstance(distance, _Distance)
            distance.fit(part, weights)
            parts.append(distance(part))
        scores, levels = torch.stack([*parts, entropy(logits.log_softmax(1))], dim=1), len(self.widths) - 1
        shares = scores.new_tensor([1, *[1 / max(levels, 1)] * levels, 1])
        shares /= _mean_and_std(scores, weights)[1]
        mean, std = _mean_and_std(scores @ shares, weights)
        self.weights.copy_(shares / std)
        self.offset.copy_(-mean / std)
        self.fitted.fill_(True)
        self._is_fitted = True

    def of_last_layer(self, features: Tensor, logits: Tensor) -> Tensor:
        """The last layer's N×1×h×w term of the score, from its N×C×h×w features and its logits."""
        with torch.autocast(features.device.type, enabled=False):
            distance = self.distances[0](features.movedim(1, -1))
            uncertainty = entropy(logits.contiguous().log_softmax(1))
            return (self.weights[0] * distance + self.weights[-1] * uncertainty + self.offset)[:, None]

    def forward(self, last_layer_term: Tensor, levels: Sequence[Tensor], align_corners: bool) -> Tensor:
        """The N×1×h×w score, from the result of `of_last_layer` and the backbone's feature maps."""
        total, size = last_layer_term, last_layer_term.shape[2:]
        with torch.autocast(total.device.type, enabled=False):
            for level, distance, weight in zip(levels, self.distances[1:], self.weights[1:-1], strict=True):
                part = weight * distance(level.movedim(1, -1))[:, None]
                total = total + interpolate(part, tuple(size), mode="bilinear", align_corners=align_corners)
            # Smoothing suppresses thin lines along class boundaries, and keeps objects.
            return avg_pool2d(total, 3, stride=1, padding=1, count_include_pad=False)
