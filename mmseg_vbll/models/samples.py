"""Where a prediction lives on a SegDataSample."""

from collections.abc import Mapping

from mmengine.structures import PixelData
from mmseg.structures import SegDataSample
from torch import Tensor

from mmseg_vbll.functional import Prediction
from mmseg_vbll.maps import MAPS

#: Each map's name in exported files, and its field on a sample.
MAP_FIELDS = {
    "total": "total_entropy",
    "aleatoric": "aleatoric_entropy",
    "epistemic": "epistemic_entropy",
    "confidence": "confidence",
    "novelty": "novelty",
}
DEPTH_FIELDS = {"depth": "pred_depth_map", "aleatoric_std": "aleatoric_std", "epistemic_std": "epistemic_std"}


def to_fields(prediction: Prediction) -> dict[str, Tensor]:
    """The fields that a prediction gives, with its own shapes: all but novelty."""
    maps = {field: getattr(prediction, name) for name, field in MAP_FIELDS.items() if name != "novelty"}
    return dict(seg_logits=prediction.log_probs, pred_sem_seg=prediction.labels, **maps)


def set_fields(sample: SegDataSample, fields: Mapping[str, Tensor]) -> SegDataSample:
    sample.set_data({name: PixelData(data=values) for name, values in fields.items()})
    return sample


def maps_of(sample: SegDataSample) -> dict[str, Tensor]:
    """The sample's 1×H×W maps by name, in the order of `MAPS`."""
    return {name: sample.get(spec.sample_field).data for name, spec in MAPS.items() if spec.sample_field in sample}


def read_prediction(sample: SegDataSample) -> Prediction:
    entropies = (sample.get(MAP_FIELDS[name]).data for name in ("total", "aleatoric", "epistemic"))
    return Prediction(sample.seg_logits.data[None], *entropies)
