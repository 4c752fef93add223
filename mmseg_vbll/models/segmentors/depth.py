"""The depth estimator that turns a Bayesian head's distribution into depth and two standard deviations."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from mmseg.models.segmentors import DepthEstimator
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from torch import Tensor

from mmseg_vbll.errors import ConfigError
from mmseg_vbll.functional import LogitDistribution, predict_regression
from mmseg_vbll.functional.numerics import bounded_exp
from mmseg_vbll.models.heads.depth import VBLLDepthHead
from mmseg_vbll.models.samples import set_fields
from mmseg_vbll.models.segmentors.base import CheckedModel
from mmseg_vbll.models.segmentors.checkpoint_checks import (
    check_can_predict,
)
from mmseg_vbll.models.tiling.bands import Band, join_bands
from mmseg_vbll.models.tiling.windows import WindowPlan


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

    @torch.no_grad()
    def predict(
        self, inputs: Tensor, data_samples: list[SegDataSample] | None = None, keep_logits: bool = True
    ) -> list[SegDataSample]:
        """Add the three maps to each sample. `keep_logits` is the segmentor's argument, and changes nothing."""
        check_can_predict(self._unfit or [])
        samples = data_samples or [SegDataSample() for _ in inputs]
        return [
            set_fields(sample, next(self.predict_blocks(image[None], sample))[1])
            for image, sample in zip(inputs, samples, strict=True)
        ]

    def predict_blocks(
        self, image: Tensor, sample: SegDataSample, keep_logits: bool = True, block_rows: int | None = None
    ) -> Iterator[Band]:
        """The sample's fields for a 1×C×H×W image, `block_rows` rows at a time, or else all in one block."""
        grid = WindowPlan(image, sample, self.test_cfg)
        return join_bands(self._field_bands(grid, sample), grid.rows.original, block_rows)

    def _field_bands(self, grid: WindowPlan, sample: SegDataSample) -> Iterator[Band]:
        templates: list[LogitDistribution] = []

        def coarse_moments(views: Tensor) -> Tensor:
            # On a CPU, the compiled network is slower than the plain one.
            extract = torch.compile(self.extract_feat) if self.compiled and not views.is_cpu else self.extract_feat
            with torch.autocast(views.device.type, torch.bfloat16) if self.bfloat16 else nullcontext():
                features = self.decode_head.features(extract(views, [sample.metainfo] * len(views)))
            outputs = self.decode_head.distribution(features)
            templates[:] = [outputs.map(lambda moment: moment.new_empty(0, 1))]
            return torch.cat(outputs.moments(), dim=1)

        for rows, band in grid.bands(coarse_moments, 1, self.align_corners):
            log_depth = predict_regression(templates[0].with_moments(band.split(1, dim=1)), self.std_scale)
            # The median, and its spread to first order. Under t-VBLL, depth itself has no mean or variance.
            depth = bounded_exp(log_depth.mean)
            fields = dict(
                pred_depth_map=depth,
                aleatoric_std=depth * log_depth.aleatoric_variance.sqrt(),
                epistemic_std=depth * log_depth.epistemic_variance.sqrt(),
            )
            yield rows, {name: values.float().transpose(0, 1) for name, values in fields.items()}
