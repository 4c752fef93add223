"""The depth estimator that turns a Bayesian head's distribution into depth and two standard deviations."""

from collections.abc import Sequence
from typing import Any

import torch
from mmseg.models.segmentors import DepthEstimator
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from torch import Tensor

from mmseg_vbll.errors import ConfigError
from mmseg_vbll.functional import LogitDistribution, predict_regression
from mmseg_vbll.functional.numerics import bounded_exp
from mmseg_vbll.models.blocks import Coarse, Tensors
from mmseg_vbll.models.heads.depth import VBLLDepthHead
from mmseg_vbll.models.segmentors.base import CheckedModel
from mmseg_vbll.models.windows import WindowPlan


@MODELS.register_module()
class UncertaintyDepthEstimator(CheckedModel, DepthEstimator):
    """DepthEstimator for VBLLDepthHead.

    Args:
        std_scale: a factor on both standard deviations, fitted on held-out images.
        **kwargs: the arguments of CheckedModel and DepthEstimator.
    """

    def __init__(self, std_scale: float = 1.0, **kwargs: Any) -> None:
        if not std_scale > 0:
            raise ConfigError(f"std_scale={std_scale} cannot scale a standard deviation. Choose a value above 0.")
        super().__init__(**kwargs)
        head = self.decode_head
        if not isinstance(head, VBLLDepthHead):
            raise ConfigError(f"UncertaintyDepthEstimator needs VBLLDepthHead, not {type(head).__name__}. Use it.")
        padding = getattr(self.data_preprocessor, "seg_pad_val", 0)
        if head.min_depth < padding < head.max_depth:
            raise ConfigError(
                f"data_preprocessor pads depth maps with {padding}, which the head would learn as a depth. "
                "Set seg_pad_val=0."
            )
        self.std_scale = std_scale

    def extract_feat(self, inputs: Tensor, batch_img_metas: list[dict] | None = None) -> list[Tensor]:
        # VPD's backbone is told each image's kind of room.
        if getattr(self.backbone, "class_embed_select", False):
            return DepthEstimator.extract_feat(self, inputs, batch_img_metas)
        return super().extract_feat(inputs)

    def loss(self, inputs: Tensor, data_samples: list[SegDataSample]) -> dict[str, Tensor]:
        self._begin_training_step()
        return super().loss(inputs, data_samples)

    def coarse(self, windows: Tensor, network: Any, plan: WindowPlan) -> Coarse:
        with self._autocast(windows):
            levels = self._extract_for_prediction(network, windows, [plan.metainfo] * len(windows))
            features = self.decode_head.features(levels)
        log_depth = self.decode_head.distribution(features)
        no_pixels = log_depth.map(lambda moment: moment.new_empty(0, 1))
        return torch.cat(log_depth.moments(), dim=1), lambda tile: no_pixels.with_moments(tile.split(1, dim=1))

    def pixels(self, outputs: Sequence[LogitDistribution]) -> Tensors:
        log_depth = predict_regression(outputs[0], self.std_scale)
        # The median, and its spread to first order. Under t-VBLL, depth itself has no mean or variance.
        depth = bounded_exp(log_depth.mean)
        epistemic, aleatoric = self._split(log_depth.epistemic_variance, log_depth.aleatoric_variance)
        maps = dict(depth=depth, aleatoric_std=depth * aleatoric.sqrt(), epistemic_std=depth * epistemic.sqrt())
        return {name: values[0].float() for name, values in maps.items()}
