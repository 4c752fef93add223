"""The `novelty` map. Its statistics are stored in the decode head, which refits them in training."""

from collections.abc import Sequence
from typing import Any

from mmseg.registry import MODELS
from torch import Tensor

from mmseg_vbll.functional import LogitDistribution
from mmseg_vbll.maps import MAPS
from mmseg_vbll.models.scorers.base import Maps, Scorer


@MODELS.register_module()
class NoveltyScorer(Scorer):
    """Gives `novelty`: how far a pixel's features lie from those of the training pixels."""

    maps = (MAPS["novelty"],)
    mean_only = True

    def is_ready(self, head: Any) -> bool:
        return bool(head.novelty.fitted)

    def score_features(self, head: Any, features: Tensor, logits: LogitDistribution) -> Maps:
        return dict(novelty=head.novelty.of_last_layer(features, logits.mean)[:, 0])

    def score_window(self, head: Any, levels: Sequence[Tensor], logits: LogitDistribution, maps: Maps) -> Maps:
        return dict(novelty=head.novelty(maps["novelty"][:, None], head.levels(levels), head.align_corners)[:, 0])
