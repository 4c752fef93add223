"""The `unknown` map: a model's best evidence for things of no known class, as a false-alarm rate."""

import torch
from mmseg.registry import MODELS
from torch import Tensor

from mmseg_vbll.functional import LogitDistribution, Prediction
from mmseg_vbll.maps import MapSpec
from mmseg_vbll.models.scorers.base import Maps
from mmseg_vbll.models.scorers.fitted import FittedScorer
from mmseg_vbll.models.scorers.patch_distance import PATCH_TERMS

# A checkpoint has a weight for each, in this order.
_TERMS = ("negative_max_logit", "novelty", *PATCH_TERMS)
# How much each standardised term counts, without and with a frozen network.
_SHARES = dict(negative_max_logit=1.0, novelty=1.0)
_FROZEN_SHARES = dict.fromkeys(PATCH_TERMS, 1.0)
# The values of the map at which the score's quantiles are stored. Beyond the last, the last slope goes on.
_LEVELS = (0.0, 0.1, 0.3, 0.6, 1.0, 1.5, 2.0, 3.0)


def _terms(logits: LogitDistribution, maps: Maps) -> Maps:
    return dict(negative_max_logit=-logits.mean.amax(1)) | {name: maps[name] for name in _TERMS if name in maps}


@MODELS.register_module()
class UnknownScorer(FittedScorer):
    """Gives `unknown`. It exceeds t on a share of 10^−t of the known pixels of held-out images."""

    maps = (MapSpec("unknown", "Unknown", "−log₁₀ of the false-alarm rate", "inferno", 0, 4),)
    state = ("weights", "quantiles")
    weights: Tensor
    quantiles: Tensor

    @torch.no_grad()
    def fit(self, logits: LogitDistribution, maps: Maps, areas: Tensor) -> None:
        """Learn from the outputs at P held-out pixels of known classes, each of which stands for `areas`."""
        terms, areas = _terms(logits, maps), areas / areas.sum()
        shares = _FROZEN_SHARES if PATCH_TERMS[0] in terms else _SHARES
        weights = areas.new_zeros(len(_TERMS))
        for name, values in terms.items():
            mean = areas @ values
            std = (areas @ (values - mean).square()).sqrt()
            # A term that barely varies would be all rounding error once standardised.
            if std > 1e-3 * mean.abs() + 1e-9:
                weights[_TERMS.index(name)] = shares.get(name, 0) / std
        scores, order = _weighted_sum(terms, weights).cpu().sort(descending=True)
        rates = 10 ** -torch.tensor(_LEVELS, dtype=torch.float64)
        places = torch.searchsorted(areas.cpu().double()[order].cumsum(0), rates).clamp(max=len(scores) - 1)
        # Ties, as in a blank border, would leave a step of no width.
        self.set_state(weights=weights, quantiles=scores[places] + 1e-3 * torch.arange(len(_LEVELS)))

    def score_pixels(self, logits: LogitDistribution, prediction: Prediction, maps: Maps) -> Maps:
        score = _weighted_sum(_terms(logits, maps), self.weights)
        widths, steps = self.quantiles.diff(), score.new_tensor(_LEVELS).diff()
        unknown = (score - self.quantiles[-2]).clamp(min=0) * (steps[-1] / widths[-1])
        for index in range(len(_LEVELS) - 2):
            unknown = unknown + ((score - self.quantiles[index]) / widths[index]).clamp(0, 1) * steps[index]
        return dict(unknown=unknown)


def _weighted_sum(terms: Maps, weights: Tensor) -> Tensor:
    return torch.stack([weights[_TERMS.index(name)] * values for name, values in terms.items()]).sum(0)
