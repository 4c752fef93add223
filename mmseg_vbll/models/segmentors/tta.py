"""Test-time augmentation that merges the maps as well as the labels."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.model import BaseTTAModel
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample

from mmseg_vbll.errors import ConfigError
from mmseg_vbll.functional import Prediction, mix_predictions
from mmseg_vbll.models.blocks import TensorBlock, Tensors, set_fields
from mmseg_vbll.models.segmentors.encoder_decoder import (
    PREDICTION_MAPS,
    UncertaintyEncoderDecoder,
    prediction_maps,
)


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


def _prediction(view: Tensors) -> Prediction:
    return Prediction(view["logits"][None], view["total"], view["aleatoric"], view["epistemic"])


def _merged(samples: Sequence[SegDataSample]) -> SegDataSample:
    views = [TensorBlock.of_sample(sample) for sample in samples]
    mixture = mix_predictions(_prediction(view.tensors) for view in views)
    scored = (name for name in views[0].maps if name not in PREDICTION_MAPS)
    means = {name: torch.stack([view.tensors[name] for view in views]).mean(0) for name in scored}
    classes = dict(labels=mixture.labels, logits=mixture.log_probs[0])
    return set_fields(samples[0], prediction_maps(mixture) | means | classes)
