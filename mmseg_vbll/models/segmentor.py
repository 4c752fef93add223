"""The segmentor that turns a Bayesian head's logit distribution into labels and entropy maps."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from mmengine.logging import MessageHub
from mmseg.models import EncoderDecoder
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from mmseg.utils import add_prefix
from torch import Tensor

from mmseg_vbll.compat.downloads import explaining_downloads
from mmseg_vbll.compat.runner import calling_runner
from mmseg_vbll.errors import ConfigError
from mmseg_vbll.functional import AnalyticEstimator, LogitDistribution, MonteCarloEstimator, predict
from mmseg_vbll.functional.prediction import Estimator
from mmseg_vbll.models.bayesian_head import BayesianHead
from mmseg_vbll.models.checkpoint_fit import (
    check_can_freeze,
    check_can_predict,
    check_can_train,
    check_format_version,
    unfit_entries,
)
from mmseg_vbll.models.fast_mit import is_stock_mit, mit_features
from mmseg_vbll.models.samples import set_fields, to_fields
from mmseg_vbll.models.windows import WindowGrid

#: The version of the settings that configs give this package's components.
CONFIG_VERSION = 1

_ESTIMATORS = {estimator.__name__: estimator for estimator in (AnalyticEstimator, MonteCarloEstimator)}


def _build_estimator(type: str = "AnalyticEstimator", **settings: Any) -> Estimator:
    if type not in _ESTIMATORS:
        raise ConfigError(f"estimator type {type!r} is unknown. Choose {' or '.join(_ESTIMATORS)}.")
    return _ESTIMATORS[type](**settings)


@MODELS.register_module()
class UncertaintyEncoderDecoder(EncoderDecoder):
    """EncoderDecoder for a Bayesian decode head.

    Args:
        estimator: `dict(type='AnalyticEstimator')`, the default, or `dict(type='MonteCarloEstimator', …)`.
        freeze_features: train the last layer alone. BatchNorm statistics stay as they are, too.
        head_warmup_iters: do so for this many first steps, and then train everything.
        partial_checkpoint: let training start from a checkpoint that fits only in part.
        keep_labels: predict the class with the largest mean logit, as a plain model does.
        bfloat16: run the network in bfloat16 when predicting. Variances and maps stay float32.
        compiled: predict through `torch.compile`: the estimator, and on a GPU the backbone too.
        config_version: the version of this package's settings that the config was written for.
        **kwargs: EncoderDecoder's arguments.
    """

    def __init__(
        self,
        estimator: Mapping[str, Any] | None = None,
        freeze_features: bool = False,
        head_warmup_iters: int = 0,
        partial_checkpoint: bool = False,
        keep_labels: bool = False,
        bfloat16: bool = False,
        compiled: bool = False,
        config_version: int = 1,
        **kwargs: Any,
    ) -> None:
        if config_version > CONFIG_VERSION:
            raise ConfigError(
                f"The config has config_version={config_version}, and this mmseg-vbll reads up to "
                f"{CONFIG_VERSION}. Upgrade mmseg-vbll."
            )
        with explaining_downloads(kwargs.get("backbone", {})):
            super().__init__(**kwargs)
        self._backbone_settings = kwargs["backbone"]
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
        self.keep_labels, self.bfloat16, self.compiled = keep_labels, bfloat16, compiled
        self.freeze_features, self.head_warmup_iters = freeze_features, head_warmup_iters
        self.partial_checkpoint = partial_checkpoint
        # What the last checkpoint left unset and no training has touched since; None before either.
        self._unfit: list[str] | None = None

    def init_weights(self) -> None:
        with explaining_downloads(self._backbone_settings):
            super().init_weights()

    def _load_from_state_dict(self, state_dict: Mapping[str, Tensor], prefix: str, *args: Any) -> None:
        check_format_version(state_dict)
        # What may be missing depends on whether training or prediction follows.
        loaded = {name.removeprefix(prefix): value for name, value in state_dict.items()}
        self._unfit = unfit_entries(self.state_dict(), loaded)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extract_feat(self, inputs: Tensor) -> list[Tensor]:
        levels = mit_features(self.backbone, inputs) if is_stock_mit(self.backbone) else self.backbone(inputs)
        # timm's Swin family puts the channels last, and mmseg's wrapper leaves them there.
        if getattr(getattr(self.backbone, "timm_model", None), "output_fmt", None) == "NHWC":
            levels = [level.permute(0, 3, 1, 2) for level in levels]
        return self.neck(levels) if self.with_neck else levels

    def loss(self, inputs: Tensor, data_samples: list[SegDataSample]) -> dict[str, Tensor]:
        if self.freeze_features:
            check_can_freeze(self._unfit)
        if not self.partial_checkpoint:
            check_can_train(self._unfit or [])
        self._unfit = []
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
