"""The largest logit, a common baseline for finding unknown objects."""

from mmseg.registry import MODELS

from mmseg_vbll.functional import LogitDistribution, Prediction
from mmseg_vbll.maps import MapSpec
from mmseg_vbll.models.scorers.base import Maps, Scorer


@MODELS.register_module()
class MaxLogitScorer(Scorer):
    """Gives `max_logit`, the largest mean logit of each pixel."""

    maps = (MapSpec("max_logit", "Max logit", "logit", "cividis_r", low_is_uncertain=True),)
    mean_only = True

    def score_pixels(self, logits: LogitDistribution, prediction: Prediction, maps: Maps) -> Maps:
        return dict(max_logit=logits.mean.amax(1))
