"""Test-time augmentation that merges the maps as well as the labels."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.model import BaseTTAModel
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample

from mmseg_vbll.errors import ConfigError
from mmseg_vbll.functional import mix_predictions
from mmseg_vbll.models.samples import read_prediction, set_fields, to_fields
from mmseg_vbll.models.segmentors.encoder_decoder import UncertaintyEncoderDecoder


@MODELS.register_module()
class UncertaintyTTAModel(BaseTTAModel):
    """Averages the views' probabilities, aleatoric entropies and novelty. Disagreement counts as epistemic."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not isinstance(self.module, UncertaintyEncoderDecoder):
            raise ConfigError(
                f"UncertaintyTTAModel has no maps to merge from {type(self.module).__name__}. "
                "Set model.type='UncertaintyEncoderDecoder', or tta_model.type='SegTTAModel'."
            )

    def merge_preds(self, data_samples_list: Sequence[Sequence[SegDataSample]]) -> list[SegDataSample]:
        return [_merged(views) for views in data_samples_list]


def _merged(views: Sequence[SegDataSample]) -> SegDataSample:
    fields = to_fields(mix_predictions(map(read_prediction, views)))
    fields["seg_logits"] = fields["seg_logits"][0]
    if "novelty" in views[0]:
        fields["novelty"] = torch.stack([view.novelty.data for view in views]).mean(0)
    return set_fields(views[0], fields)
