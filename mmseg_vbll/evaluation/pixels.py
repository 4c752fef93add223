"""What the metric reads from a data sample."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.functional.numerics import entropy
from mmseg_vbll.models.samples import MAP_FIELDS


@dataclass(frozen=True)
class Pixels:
    """`log_probs` is K×H×W and the rest H×W. Each of `maps` rises with uncertainty."""

    log_probs: Tensor
    predicted: Tensor
    confidence: Tensor
    maps: dict[str, Tensor]


def read_pixels(sample: Mapping[str, Any]) -> Pixels:
    """Read a Bayesian model's prediction, or a plain one's."""
    logits, predicted = sample["seg_logits"]["data"].float(), sample["pred_sem_seg"]["data"].long()
    if not logits.isfinite().all():
        raise DataError(f"The logits of {sample.get('img_path')} are not finite. Check the log for a NaN loss.")
    if len(logits) == 1:
        # mmseg stores a one-channel head's output as a probability, and thresholds it for the labels.
        logits = torch.cat([1 - logits, logits]).clamp(min=1e-12).log()
        foreground, background = logits[1][predicted[0] == 1], logits[1][predicted[0] == 0]
        consistent = not (len(foreground) and len(background)) or foreground.min() >= background.max()
        extra = {}
    else:
        largest = logits.amax(0)
        consistent = (logits.gather(0, predicted)[0] == largest).all()
        extra = dict(max_logit=-largest)
    if not consistent:
        raise ConfigError(
            "seg_logits and pred_sem_seg disagree, as they do after SegTTAModel, which merges only the labels. "
            "Test without --tta, or score with IoUMetric."
        )

    log_probs = logits.log_softmax(0)
    confidence = log_probs.gather(0, predicted)[0].exp()
    if MAP_FIELDS["total"] in sample:
        maps = {name: sample[field]["data"][0] for name, field in MAP_FIELDS.items()}
    else:
        maps = dict(total=entropy(log_probs[None])[0], **extra)
    return Pixels(log_probs, predicted[0], confidence, maps | dict(confidence=1 - confidence))
