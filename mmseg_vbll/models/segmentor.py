"""The segmentor that turns a Bayesian head's logit distribution into labels and entropy maps."""

from collections.abc import Mapping
from typing import Any

import torch
from mmengine.logging import MessageHub
from mmseg.models import EncoderDecoder
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from mmseg.utils import add_prefix
from torch import Tensor

from mmseg_vbll.compat.runner import calling_runner
from mmseg_vbll.errors import ConfigError
from mmseg_vbll.functional import AnalyticEstimator, LogitDistribution, MonteCarloEstimator, predict
from mmseg_vbll.functional.prediction import Estimator
from mmseg_vbll.models.bayesian_head import BayesianHead
from mmseg_vbll.models.checkpoint_fit import (
    check_can_freeze,
    check_can_predict,
    check_format_version,
    unfit_entries,
)
from mmseg_vbll.models.rows import Rows, average_windows
from mmseg_vbll.models.samples import set_fields, to_fields

#: The version of the settings that configs give this package's components.
CONFIG_VERSION = 1

_ESTIMATORS = {estimator.__name__: estimator for estimator in (AnalyticEstimator, MonteCarloEstimator)}
# Logits in one band: near the cache on a CPU, and enough to keep a GPU busy.
_BAND_LOGITS = {"cpu": 2**18, "other": 2**24}


def _build_estimator(type: str = "AnalyticEstimator", **settings: Any) -> Estimator:
    if type not in _ESTIMATORS:
        raise ConfigError(f"estimator type {type!r} is unknown. Choose {' or '.join(_ESTIMATORS)}.")
    return _ESTIMATORS[type](**settings)


def _window_starts(length: int, crop: int, stride: int) -> list[int]:
    """mmseg's grid: every `stride` pixels, and a last window flush with the edge."""
    if stride > crop and length > crop:
        raise ConfigError(f"test_cfg.stride {stride} skips pixels between windows of {crop}. Make it no larger.")
    last = max(length - crop, 0)
    return [*range(0, last, stride), last]


@MODELS.register_module()
class UncertaintyEncoderDecoder(EncoderDecoder):
    """EncoderDecoder for a Bayesian decode head.

    Args:
        estimator: `dict(type='AnalyticEstimator')`, the default, or `dict(type='MonteCarloEstimator', …)`.
        freeze_features: train the last layer alone. BatchNorm statistics stay as they are, too.
        head_warmup_iters: do so for this many first steps, and then train everything.
        config_version: the version of this package's settings that the config was written for.
        **kwargs: EncoderDecoder's arguments.
    """

    def __init__(
        self,
        estimator: Mapping[str, Any] | None = None,
        freeze_features: bool = False,
        head_warmup_iters: int = 0,
        config_version: int = 1,
        **kwargs: Any,
    ) -> None:
        if config_version > CONFIG_VERSION:
            raise ConfigError(
                f"The config has config_version={config_version}, and this mmseg-vbll reads up to "
                f"{CONFIG_VERSION}. Upgrade mmseg-vbll."
            )
        super().__init__(**kwargs)
        if not isinstance(self.decode_head, BayesianHead):
            raise ConfigError(
                f"UncertaintyEncoderDecoder needs a Bayesian decode head, not {type(self.decode_head).__name__}. "
                "Use VBLLSegformerHead, TVBLLSegformerHead or HetVBLLSegformerHead."
            )
        runner = calling_runner()
        if runner is not None and runner.cfg.get("model", {}).get("type") == "SegTTAModel":
            raise ConfigError(
                "SegTTAModel merges only labels, and would leave the maps of one view. "
                "Set tta_model=dict(type='UncertaintyTTAModel')."
            )
        self.estimator = _build_estimator(**(estimator or {}))
        self.freeze_features, self.head_warmup_iters = freeze_features, head_warmup_iters
        # What the last checkpoint left unset and no training has touched since; None before either.
        self._unfit: list[str] | None = None

    def _load_from_state_dict(self, state_dict: Mapping[str, Tensor], prefix: str, *args: Any) -> None:
        check_format_version(state_dict)
        # Training may start from a checkpoint that fits in part, so only prediction is refused.
        loaded = {name.removeprefix(prefix): value for name, value in state_dict.items()}
        self._unfit = unfit_entries(self.state_dict(), loaded)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def loss(self, inputs: Tensor, data_samples: list[SegDataSample]) -> dict[str, Tensor]:
        if self.freeze_features:
            check_can_freeze(self._unfit)
        self._unfit = []
        step = MessageHub.get_current_instance().get_info("iter", 0)
        if not self.freeze_features and step >= self.head_warmup_iters:
            return super().loss(inputs, data_samples)
        # Parameters without a gradient are skipped by the optimiser, weight decay included.
        was_training = self.training
        self.eval()
        with torch.no_grad():
            features = self.decode_head.features(self.extract_feat(inputs))
        self.train(was_training)
        return add_prefix(self.decode_head.loss_by_features(features, data_samples), "decode")

    @torch.no_grad()
    def predict(
        self, inputs: Tensor, data_samples: list[SegDataSample] | None = None, keep_logits: bool = True
    ) -> list[SegDataSample]:
        """Give each sample its labels and maps. Without `keep_logits`, no K×H×W array is made."""
        check_can_predict(self._unfit or [])
        samples = data_samples or [SegDataSample() for _ in inputs]
        images, template = self._moments(inputs)
        return [
            set_fields(sample, self._fields(self._undo_pipeline(moments, sample), template, keep_logits))
            for moments, sample in zip(images, samples, strict=True)
        ]

    def _moments(self, inputs: Tensor) -> tuple[list[Rows], LogitDistribution]:
        """Each image's moments, stacked along the channels; and a distribution that can unstack them."""
        height, width = inputs.shape[2:]
        settings = self.test_cfg or {}
        mode = settings.get("mode", "whole")
        if mode not in ("whole", "slide"):
            raise ConfigError(f"test_cfg.mode={mode!r} is unknown. Choose 'whole' or 'slide'.")
        crop, stride = (settings["crop_size"], settings["stride"]) if mode == "slide" else [(height, width)] * 2

        windows: list[list[tuple[int, int, Rows]]] = [[] for _ in inputs]
        for top in _window_starts(height, crop[0], stride[0]):
            for left in _window_starts(width, crop[1], stride[1]):
                view = inputs[:, :, top : top + crop[0], left : left + crop[1]]
                logits = self.decode_head.distribution(self.decode_head.features(self.extract_feat(view)))
                stacked = torch.cat(logits.moments(), dim=1).contiguous()
                for image_windows, moments in zip(windows, stacked.split(1), strict=True):
                    rows = Rows.of(moments).resized(view.shape[2], view.shape[3], self.align_corners)
                    image_windows.append((top, left, rows))
        return [average_windows(image_windows, height, width) for image_windows in windows], logits

    def _undo_pipeline(self, moments: Rows, sample: SegDataSample) -> Rows:
        """Remove the padding, the flip and the resizing, as mmseg does for plain logits."""
        meta = sample.metainfo
        moments = moments.cropped(*meta.get("img_padding_size", meta.get("padding_size", (0, 0, 0, 0))))
        if meta.get("flip"):
            moments = moments.flipped(meta["flip_direction"])
        height, width = meta.get("ori_shape", (moments.height, moments.width))[:2]
        return moments.resized(height, width, self.align_corners)

    def _fields(self, moments: Rows, template: LogitDistribution, keep_logits: bool) -> dict[str, Tensor]:
        budget = _BAND_LOGITS["cpu" if template.mean.is_cpu else "other"]
        step = max(1, budget // (self.num_classes * moments.width))
        fields: dict[str, Tensor] = {}
        for start in range(0, moments.height, step):
            band = moments.read(start, min(start + step, moments.height))
            logits = template.with_moments(band.split(self.num_classes, dim=1))
            for name, values in to_fields(predict(logits, self.estimator)).items():
                if name == "seg_logits" and not keep_logits:
                    continue
                if start == 0:
                    fields[name] = values.new_empty(len(values), moments.height, moments.width)
                fields[name][:, start : start + step] = values
        return fields
