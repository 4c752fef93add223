"""Test-time augmentation that merges the maps as well as the labels."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.model import BaseTTAModel
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample

from mmseg_vbll.errors import ConfigError
from mmseg_vbll.functional import Prediction, mix_predictions
from mmseg_vbll.maps import MAPS
from mmseg_vbll.models.samples import maps_of, set_fields
from mmseg_vbll.models.segmentors.encoder_decoder import PREDICTION_MAPS, UncertaintyEncoderDecoder, select_maps


@MODELS.register_module()
class UncertaintyTTAModel(BaseTTAModel):
    """Averages the views' probabilities and maps. Disagreement between views counts as epistemic entropy."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not isinstance(self.module, UncertaintyEncoderDecoder):
            raise ConfigError(
                f"UncertaintyTTAModel has no maps to merge from {type(self.module).__name__}. "
                "Set model.type='UncertaintyEncoderDecoder', or tta_model.type='SegTTAModel'."
            )

    def merge_preds(self, data_samples_list: Sequence[Sequence[SegDataSample]]) -> list[SegDataSample]:
        return [_merged(views) for views in data_samples_list]


def _prediction(view: SegDataSample) -> Prediction:
    maps = maps_of(view)
    return Prediction(view.seg_logits.data[None], maps["total"], maps["aleatoric"], maps["epistemic"])


def _merged(views: Sequence[SegDataSample]) -> SegDataSample:
    mixture, names = mix_predictions(map(_prediction, views)), list(maps_of(views[0]))
    scored = [name for name in names if name not in PREDICTION_MAPS]
    means = {name: torch.stack([maps_of(view)[name] for view in views]).mean(0) for name in scored}
    fields = {MAPS[name].sample_field: values for name, values in select_maps(names, mixture, means).items()}
    return set_fields(views[0], fields | dict(seg_logits=mixture.log_probs[0], pred_sem_seg=mixture.labels))
