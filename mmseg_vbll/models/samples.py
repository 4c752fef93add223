"""Read and write a prediction on a SegDataSample."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from mmengine.structures import PixelData
from mmseg.structures import SegDataSample
from torch import Tensor

from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.maps import MAPS

# Expected Dice takes every class's probability at about this many evenly spaced pixels.
_SAMPLED_PIXELS = 2**15


def sampling_step(size: Sequence[int]) -> int:
    """`sampled_probs` has every n-th row and column of an image of this size."""
    return math.ceil(math.sqrt(math.prod(size) / _SAMPLED_PIXELS))


class SampledPixels:
    """K values at every `sampling_step`-th row and column of an image, gathered a band of rows at a time."""

    def __init__(self, channels: int, size: Sequence[int], device: torch.device) -> None:
        self._step = sampling_step(size)
        self._values = torch.empty(channels, *(-(-side // self._step) for side in size), device=device)

    def within(self, rows: slice) -> Tensor:
        """The sampled values that lie in these rows of the image."""
        return self._values[:, -(-rows.start // self._step) : -(-rows.stop // self._step)]

    def add(self, rows: slice, values: Tensor, left: int = 0) -> None:
        """Take the samples from K×rows×columns `values`, whose first column is `left`."""
        taken = values[:, -rows.start % self._step :: self._step, -left % self._step :: self._step]
        self.within(rows).narrow(2, -(-left // self._step), taken.shape[2]).copy_(taken)


def set_fields(sample: SegDataSample, fields: Mapping[str, Tensor]) -> SegDataSample:
    sample.set_data({name: PixelData(data=values) for name, values in fields.items()})
    return sample


def maps_of(sample: SegDataSample) -> dict[str, Tensor]:
    """The sample's 1×H×W maps by name, in the order of `MAPS`."""
    return {name: sample.get(spec.sample_field).data for name, spec in MAPS.items() if spec.sample_field in sample}


def class_logits(seg_logits: Tensor) -> Tensor:
    """K×H×W logits with K ≥ 2. mmseg stores a one-channel head's output as a probability."""
    if len(seg_logits) > 1:
        return seg_logits
    return torch.cat([1 - seg_logits, seg_logits]).float().clamp(min=1e-12).log()


def sampled_probs(sample: SegDataSample) -> np.ndarray | None:
    """K×h×w probabilities at every `sampling_step`-th row and column. None for depth."""
    if "pred_sem_seg" not in sample:
        return None
    if "seg_logits" not in sample:
        return sample.sampled_log_probs.data.exp().cpu().numpy()
    step = sampling_step(sample.seg_logits.shape)
    return class_logits(sample.seg_logits.data[:, ::step, ::step]).float().softmax(0).cpu().numpy()


def arrays_of(sample: SegDataSample, probs: bool = False) -> dict[str, np.ndarray]:
    """The sample's H×W maps and `labels`, and on request its K×H×W `probs`.

    With a mask, also `truth`, in which void is K, and `suspect`: the log odds of the prediction over the mask.
    """
    arrays = {name: values[0].float().cpu().numpy() for name, values in maps_of(sample).items()}
    if not arrays.keys() & {"total", "epistemic_std"}:
        raise ConfigError("The model gives no entropy maps. Set model.type='UncertaintyEncoderDecoder'.")
    for name, values in arrays.items():
        if not np.isfinite(values.sum(dtype=np.float64)):
            source = sample.get("img_path") or "the image"
            raise DataError(f"The `{name}` map of {source} is not finite. Check the training log for a NaN loss.")
    if "pred_sem_seg" not in sample:
        return arrays
    labels = sample.pred_sem_seg.data
    arrays["labels"] = labels[0].cpu().numpy()
    if probs:
        arrays["probs"] = class_logits(sample.seg_logits.data).float().softmax(0).cpu().numpy()
    if "gt_sem_seg" in sample and sample.gt_sem_seg.data.shape == labels.shape:
        logits, truth = class_logits(sample.seg_logits.data), sample.gt_sem_seg.data.to(labels.device)
        labelled = (truth >= 0) & (truth < len(logits))
        odds = logits.gather(0, labels.long()) - logits.gather(0, truth.where(labelled, labels).long())
        arrays["truth"] = truth.int().where(labelled, len(logits))[0].cpu().numpy()
        arrays["suspect"] = odds[0].float().cpu().numpy()
    return arrays
