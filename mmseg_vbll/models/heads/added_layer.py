"""A Bayesian last layer for stock heads that compute their classifier's weights from the image."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmseg.models.decode_heads import IterativeDecodeHead, SegmenterMaskTransformerHead
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from torch import Tensor, nn
from torch.nn.functional import interpolate

from mmseg_vbll.errors import ConfigError
from mmseg_vbll.models.heads.bayesian import BayesianHead
from mmseg_vbll.models.heads.wrapper import check_can_replace_loss, recording_calls


def needs_added_layer(head_class: Any) -> bool:
    """Whether this is the head of K-Net or of Segmenter."""
    return isinstance(head_class, type) and issubclass(
        head_class, IterativeDecodeHead | SegmenterMaskTransformerHead
    )


@MODELS.register_module()
class VBLLAddedLayerHead(BayesianHead):
    """Adds a Bayesian layer after the head of K-Net or Segmenter, which has no fixed last layer.

    Its features are the stock head's K logits, followed by the pixel embedding that the head compares with its
    class vectors. Its mean starts as the identity on the logits.

    Args:
        stock_head: that head's settings.
        variant: 'vbll', 't-vbll' or 'het-vbll'.
        **kwargs: the arguments of every Bayesian head. Channels and classes are taken from the stock head.
    """

    def __init__(self, stock_head: Mapping[str, Any], variant: str = "het-vbll", **kwargs: Any) -> None:
        if not needs_added_layer(MODELS.get(stock_head["type"])):
            raise ConfigError(
                f"VBLLAddedLayerHead is for K-Net and Segmenter, not {stock_head['type']}. Use VBLLWrapperHead."
            )
        # K-Net's constructor removes keys from its settings.
        stock = MODELS.build(copy.deepcopy(stock_head))
        is_knet = isinstance(stock, IterativeDecodeHead)
        first = stock.kernel_generate_head if is_knet else stock
        width = first.channels if is_knet else stock.patch_proj.in_features
        if kwargs.setdefault("num_classes", stock.num_classes) != stock.num_classes:
            raise ConfigError(
                f"num_classes={kwargs['num_classes']}, but stock_head has {stock.num_classes}. Make them agree."
            )
        self.variant = variant
        selects_several = first.input_transform == "multiple_select"
        super().__init__(
            in_channels=first.in_channels,
            in_index=first.in_index if selects_several else -1,
            input_transform="multiple_select" if selects_several else None,
            channels=stock.num_classes + width,
            dropout_ratio=0,
            init_cfg=None,
            **dict(ignore_index=stock.ignore_index, align_corners=stock.align_corners) | kwargs,
        )
        self.stock_head = stock
        nn.init.dirac_(self.conv_seg.weight)
        nn.init.zeros_(self.conv_seg.bias)

    def _transform_inputs(self, inputs: Sequence[Tensor]) -> Any:
        return getattr(self.stock_head, "kernel_generate_head", self.stock_head)._transform_inputs(inputs)

    def features(self, inputs: Sequence[Tensor]) -> Tensor:
        stock = self.stock_head
        is_knet = isinstance(stock, IterativeDecodeHead)
        reader = stock.kernel_update_head[-1] if is_knet else stock.patch_proj
        with recording_calls(reader) as calls:
            output = stock(inputs)
        # In training mode K-Net returns the logits of every stage.
        logits, embedding = output[-1] if isinstance(output, list) else output, calls[reader][0]
        if not is_knet:
            embedding = embedding.mT.unflatten(2, logits.shape[2:])
        elif embedding.shape[2:] != logits.shape[2:]:
            embedding = interpolate(embedding, logits.shape[2:], mode="bilinear", align_corners=False)
        return torch.cat([logits, embedding], dim=1)

    def loss(self, inputs: Sequence[Tensor], batch_data_samples: list[SegDataSample], train_cfg: Any) -> dict:
        check_can_replace_loss(type(self.stock_head))
        return super().loss(inputs, batch_data_samples, train_cfg)
