"""The labels and maps of a plain segmentor, which has no Bayesian head."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from mmseg.models import EncoderDecoder
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.structures import SegDataSample
from torch import Tensor

from mmseg_vbll.functional.numerics import entropy, fast_argmax
from mmseg_vbll.models.blocks import Coarse, Tensors, class_logits
from mmseg_vbll.models.windows import WindowPlan

# mmseg's own versions of these do no more than resize the head's logits.
_SEGMENTOR_METHODS = ("predict", "inference", "whole_inference", "slide_inference", "postprocess_result")
_HEAD_METHODS = ("predict", "predict_by_feat")


def _inherits(module: Any, base: type, methods: Sequence[str]) -> bool:
    return all(getattr(type(module), name, None) is getattr(base, name) for name in methods)


class PlainModel:
    """A stock segmentor as a BlockModel. `maps` may ask for `max_logit`."""

    def __init__(self, segmentor: Any, maps: Collection[str]) -> None:
        self._segmentor, self._maps, self.num_classes = segmentor, maps, segmentor.out_channels

    def networks(self) -> Sequence[Any]:
        return [self._segmentor]

    def coarse(self, windows: Tensor, network: Any, plan: WindowPlan) -> Coarse:
        size = windows.shape[2:]
        meta = {**plan.metainfo, **dict.fromkeys(("ori_shape", "img_shape", "pad_shape"), size)}
        meta |= dict(flip=False, img_padding_size=(0, 0, 0, 0))
        if not _inherits(network, EncoderDecoder, _SEGMENTOR_METHODS):
            samples = network.predict(windows, [SegDataSample(metainfo=meta) for _ in windows])
            logits = torch.stack([sample.seg_logits.data for sample in samples])
            logits = logits.logit(eps=1e-7) if self.num_classes == 1 else logits
        elif _inherits(network, EncoderDecoder, ["encode_decode"]) and _inherits(
            network.decode_head, BaseDecodeHead, _HEAD_METHODS
        ):
            # At the head's resolution, which takes a sixteenth of the memory.
            logits = network(windows, mode="tensor")
        else:
            logits = network.encode_decode(windows, [meta] * len(windows))
        return logits, lambda tile: tile[0]

    def pixels(self, outputs: Sequence[Tensor]) -> Tensors:
        logits = outputs[0]
        if self.num_classes == 1:
            logits = logits.sigmoid()
            labels = (logits > self._segmentor.decode_head.threshold).long()
        else:
            labels = fast_argmax(logits[None])
        log_probs = class_logits(logits).log_softmax(0)
        maps = dict(total=entropy(log_probs[None]), confidence=log_probs.gather(0, labels).exp())
        if "max_logit" in self._maps:
            maps["max_logit"] = logits.amax(0, keepdim=True)
        return maps | dict(labels=labels, logits=logits)
