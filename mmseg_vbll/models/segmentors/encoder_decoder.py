"""The segmentor that turns a Bayesian head's logit distribution into labels and entropy maps."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from mmengine.logging import MessageHub
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from mmseg.utils import add_prefix
from torch import Tensor

from mmseg_vbll.compat.runner import calling_runner
from mmseg_vbll.errors import ConfigError
from mmseg_vbll.functional import AnalyticEstimator, LogitDistribution, MonteCarloEstimator, predict
from mmseg_vbll.functional.prediction import Estimator
from mmseg_vbll.models.heads.bayesian import BayesianHead
from mmseg_vbll.models.samples import set_fields, to_fields
from mmseg_vbll.models.segmentors.base import CheckedModel
from mmseg_vbll.models.segmentors.checkpoint_checks import (
    check_can_freeze,
    check_can_predict,
)
from mmseg_vbll.models.tiling.windows import WindowGrid

_ESTIMATORS = {estimator.__name__: estimator for estimator in (AnalyticEstimator, MonteCarloEstimator)}


def _build_estimator(type: str = "AnalyticEstimator", **settings: Any) -> Estimator:
    if type not in _ESTIMATORS:
        raise ConfigError(f"estimator type {type!r} is unknown. Choose {' or '.join(_ESTIMATORS)}.")
    return _ESTIMATORS[type](**settings)


@MODELS.register_module()
class UncertaintyEncoderDecoder(CheckedModel):
    """EncoderDecoder for a Bayesian decode head.

    Args:
        estimator: `dict(type='AnalyticEstimator')`, the default, or `dict(type='MonteCarloEstimator', …)`.
        freeze_features: train the last layer alone. BatchNorm statistics stay as they are, too.
        head_warmup_iters: do so for this many first steps, and then train everything.
        keep_labels: predict the class with the largest mean logit, as a plain model does.
        **kwargs: the arguments of CheckedModel and EncoderDecoder.
    """

    def __init__(
        self,
        estimator: Mapping[str, Any] | None = None,
        freeze_features: bool = False,
        head_warmup_iters: int = 0,
        keep_labels: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not isinstance(self.decode_head, BayesianHead):
            raise ConfigError(
                f"UncertaintyEncoderDecoder needs a Bayesian decode head, not {type(self.decode_head).__name__}. "
                "Use one such as HetVBLLSegformerHead or VBLLWrapperHead."
            )
        # Padding that the head does not ignore would be a label beyond its classes, or a wrong one.
        self.data_preprocessor.seg_pad_val = self.decode_head.ignore_index
        runner = calling_runner()
        if runner is not None and runner.cfg.get("model", {}).get("type") == "SegTTAModel":
            raise ConfigError(
                "SegTTAModel merges only labels, and would leave the maps of one view. "
                "Set tta_model=dict(type='UncertaintyTTAModel')."
            )
        self.estimator = _build_estimator(**(estimator or {}))
        self.keep_labels = keep_labels
        self.freeze_features, self.head_warmup_iters = freeze_features, head_warmup_iters

    def loss(self, inputs: Tensor, data_samples: list[SegDataSample]) -> dict[str, Tensor]:
        if self.freeze_features:
            check_can_freeze(self._unfit)
        self._begin_training_step()
        step = MessageHub.get_current_instance().get_info("iter", 0)
        if not self.freeze_features and step >= self.head_warmup_iters:
            return super().loss(inputs, data_samples)
        # Parameters without a gradient are skipped by the optimiser, weight decay included.
        was_training = self.training
        self.eval()
        with torch.no_grad():
            levels = self.extract_feat(inputs)
            features = self.decode_head.features(levels)
        self.train(was_training)
        return add_prefix(self.decode_head.loss_by_features(features, data_samples, levels), "decode")

    @torch.no_grad()
    def predict(
        self, inputs: Tensor, data_samples: list[SegDataSample] | None = None, keep_logits: bool = True
    ) -> list[SegDataSample]:
        """Add labels and maps to each sample. Without `keep_logits`, nothing is K×H×W and labels are int16."""
        check_can_predict(self._unfit or [])
        samples = data_samples or [SegDataSample() for _ in inputs]
        return [
            set_fields(sample, self._fields(image[None], sample, keep_logits))
            for image, sample in zip(inputs, samples, strict=True)
        ]

    def _fields(self, image: Tensor, sample: SegDataSample, keep_logits: bool) -> dict[str, Tensor]:
        novelty = bool(self.decode_head.novelty.fitted)
        templates: list[LogitDistribution] = []
        extract, estimator = self.extract_feat, self.estimator
        if self.compiled:
            # On a CPU, the compiled network is slower than the plain one.
            extract = extract if image.is_cpu else torch.compile(extract)
            estimator = AnalyticEstimator(compiled=True) if isinstance(estimator, AnalyticEstimator) else estimator

        def coarse_maps(views: Tensor) -> Tensor:
            with torch.autocast(views.device.type, torch.bfloat16) if self.bfloat16 else nullcontext():
                maps, logits = self.decode_head.coarse_maps(extract(views), novelty)
            templates[:] = [logits.map(lambda moment: moment.new_empty(0, self.num_classes))]
            return maps

        grid = WindowGrid(image, sample, self.test_cfg)
        fields: dict[str, Tensor] = {}
        for rows, band in grid.bands(coarse_maps, self.num_classes, self.align_corners):
            moments = band[:, : band.shape[1] - novelty].split(self.num_classes, dim=1)
            found = to_fields(predict(templates[0].with_moments(moments), estimator, self.keep_labels))
            found |= dict(novelty=band[:, -1]) if novelty else {}
            # Taken at the end, when the windows' memory is free.
            del found["aleatoric_entropy"]
            if not keep_logits:
                del found["seg_logits"]
                found["pred_sem_seg"] = found["pred_sem_seg"].short()
            for name, values in found.items():
                planes = values.transpose(0, 1) if values.ndim == 3 else values[None]
                if name not in fields:
                    fields[name] = planes.new_empty(len(planes), grid.rows.original, grid.columns.original)
                fields[name][:, rows] = planes
        return fields | dict(aleatoric_entropy=fields["total_entropy"] - fields["epistemic_entropy"])
