"""The `unknown` map: a model's best evidence for things of no known class, as a false-alarm rate."""

from itertools import pairwise

import torch
from mmseg.registry import MODELS
from torch import Tensor

from mmseg_vbll.errors import ConfigError
from mmseg_vbll.functional import LogitDistribution, Prediction
from mmseg_vbll.maps import MapSpec
from mmseg_vbll.models.scorers.base import Maps
from mmseg_vbll.models.scorers.fitted import FittedScorer
from mmseg_vbll.models.scorers.patch_distance import PATCH_TERMS

# The terms that are added up, without and with a frozen network. A checkpoint has a weight for each of both.
_PLAIN_TERMS, _FROZEN_TERMS = ("negative_max_logit", "novelty"), ("total", *PATCH_TERMS)
_TERMS = (*_PLAIN_TERMS, *_FROZEN_TERMS)
# The values of the map at which the sum's quantiles are stored. Beyond the last, the last slope goes on.
_LEVELS = (0.0, 0.1, 0.3, 0.6, 1.0, 1.5, 2.0, 3.0)


def _term(name: str, logits: LogitDistribution, prediction: Prediction, maps: Maps) -> Tensor:
    if name == "negative_max_logit":
        return -logits.mean.amax(1)
    if name != "total" and name not in maps:
        raise ConfigError(
            f"The checkpoint's `unknown` map needs {name}, which no scorer of this config gives. "
            "Put back the `scorers` that `fit` wrote, and add your own to that list."
        )
    return prediction.total if name == "total" else maps[name]


@MODELS.register_module()
class UnknownScorer(FittedScorer):
    """Gives `unknown`. It exceeds t on a share of 10^−t of the known pixels of held-out images."""

    maps = (MapSpec("unknown", "Unknown", "−log₁₀ of the false-alarm rate", "inferno", 0, 4),)
    mean_only = True
    state = ("weights", "quantiles")
    weights: Tensor
    quantiles: Tensor

    def set_state(self, **tensors: Tensor) -> None:
        super().set_state(**tensors)
        # As numbers, so that prediction neither waits for the device nor branches on a tensor.
        self._weights = {
            name: weight for name, weight in zip(_TERMS, self.weights.tolist(), strict=True) if weight
        }
        self._quantiles: list[float] = self.quantiles.tolist()

    @torch.no_grad()
    def fit(self, logits: LogitDistribution, prediction: Prediction, maps: Maps, areas: Tensor) -> None:
        """Learn from the outputs at P held-out pixels of known classes, each of which stands for `areas`."""
        areas = areas.cpu().double() / areas.sum().cpu()
        weights, scores = torch.zeros(len(_TERMS)), torch.zeros_like(areas)
        plain = [name for name in _PLAIN_TERMS if name != "novelty" or name in maps]
        for name in _FROZEN_TERMS if PATCH_TERMS[0] in maps else plain:
            values = _term(name, logits, prediction, maps).cpu().double()
            mean = areas @ values
            std = (areas @ (values - mean).square()).sqrt()
            # A term that barely varies would be all rounding error once standardised.
            if std > 1e-3 * mean.abs() + 1e-9:
                weights[_TERMS.index(name)] = 1 / std
                scores += values / std
        scores, order = scores.sort(descending=True)
        rates = 10 ** -torch.tensor(_LEVELS, dtype=torch.float64)
        places = torch.searchsorted(areas[order].cumsum(0), rates).clamp(max=len(scores) - 1)
        # Ties, as in a blank border, would leave a step of no width.
        self.set_state(weights=weights, quantiles=scores[places].float() + 1e-3 * torch.arange(len(_LEVELS)))

    def score_pixels(self, logits: LogitDistribution, prediction: Prediction, maps: Maps) -> Maps:
        score = torch.zeros_like(prediction.total)
        for name, weight in self._weights.items():
            score = score.add(_term(name, logits, prediction, maps), alpha=weight)
        unknown, steps = torch.zeros_like(score), zip(pairwise(self._quantiles), pairwise(_LEVELS), strict=True)
        for (low, high), (bottom, top) in steps:
            excess = (score - low).clamp(0.0, None if top == _LEVELS[-1] else high - low)
            unknown = unknown.add(excess, alpha=(top - bottom) / (high - low))
        return dict(unknown=unknown)
