"""Turn a sample's logits into probabilities and maps, a block of rows at a time."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.functional.numerics import quick_exp
from mmseg_vbll.maps import MAPS
from mmseg_vbll.models.blocks import class_logits

#: The side of the patches that PAvPU scores.
PATCH = 4
# Logits in one block: near the cache on a CPU, and enough to keep a GPU busy.
_BLOCK_LOGITS = {"cpu": 2**21, "other": 2**26}


@dataclass(frozen=True)
class ProbabilityBlock:
    """A block of an image's rows. `log_probs` and `probs` are K×H×W, and the rest H×W."""

    rows: slice
    log_probs: Tensor
    probs: Tensor
    predicted: Tensor
    maps: dict[str, Tensor]


def _check_agreement(agree: Tensor | bool) -> None:
    if not agree:
        raise ConfigError(
            "seg_logits and pred_sem_seg disagree, as they do after SegTTAModel, which merges only the labels. "
            "Test without --tta, or score with IoUMetric."
        )


def probability_blocks(sample: Mapping[str, Any]) -> Iterator[ProbabilityBlock]:
    """Yield a Bayesian or a plain model's prediction in blocks that split no patch.

    `maps` has the sample's maps and `confidence`. A plain model gets `total` and `max_logit` from its logits.
    """
    logits, predicted = sample["seg_logits"]["data"], sample["pred_sem_seg"]["data"].long()
    # A head of one channel has a threshold, which need not be a half.
    thresholded = len(logits) == 1
    if thresholded:
        foreground, background = logits[predicted == 1], logits[predicted == 0]
        _check_agreement(not (len(foreground) and len(background) and foreground.min() < background.max()))
    logits = class_logits(logits)
    fields = {name: sample.get(spec.sample_field) for name, spec in MAPS.items()}
    sample_maps = {name: field["data"][0] for name, field in fields.items() if field is not None}

    budget = _BLOCK_LOGITS["cpu" if logits.is_cpu else "other"]
    step = PATCH * max(1, budget // (PATCH * logits[:, 0].numel()))
    for rows in (slice(start, start + step) for start in range(0, logits.shape[1], step)):
        block_logits, winner = logits[:, rows].float(), predicted[:, rows]
        if not block_logits.sum().isfinite():
            raise DataError(
                f"The logits of {sample.get('img_path')} are not finite. Check the log for a NaN loss."
            )
        maps = {name: values[rows] for name, values in sample_maps.items()}
        largest = block_logits.amax(0)
        if not thresholded:
            _check_agreement(torch.equal(block_logits.gather(0, winner)[0], largest))
        log_probs = block_logits - largest
        probs = quick_exp(log_probs)
        total = probs.sum(0)
        log_probs -= total.log()
        probs /= total
        if "total" not in maps:
            maps["total"] = -(probs * log_probs).sum(0)
            maps |= {} if thresholded else dict(max_logit=largest)
        yield ProbabilityBlock(
            rows, log_probs, probs, winner[0], maps | dict(confidence=probs.gather(0, winner)[0])
        )
