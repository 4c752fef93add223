"""What the segmentor and the depth estimator share: common settings, checks on checkpoints, and `predict`."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from mmseg.models import EncoderDecoder
from mmseg.structures import SegDataSample
from torch import Tensor

from mmseg_vbll.compat.extras import explaining_downloads
from mmseg_vbll.errors import ConfigError
from mmseg_vbll.functional.numerics import maybe_compile
from mmseg_vbll.functional.width import widened
from mmseg_vbll.models.backbones.fast_mit import is_stock_mit, mit_features
from mmseg_vbll.models.backbones.stem import adapting_stem
from mmseg_vbll.models.blocks import predict_blocks
from mmseg_vbll.models.checkpoint_checks import (
    check_can_predict,
    check_can_train,
    check_format_version,
    mismatched_keys,
)
from mmseg_vbll.models.scorers import FittedScorer, PosteriorWidth
from mmseg_vbll.models.windows import NetworkInput, WindowPlan

#: The version of the settings that configs give this package's components.
CONFIG_VERSION = 2


class CheckedModel(EncoderDecoder):
    """An EncoderDecoder that refuses a checkpoint which does not fit. Subclasses add `coarse` and `pixels`.

    Args:
        partial_checkpoint: let training start from a checkpoint that fits only in part.
        bfloat16: run the network in bfloat16 when predicting. Variances and maps stay float32.
        compiled: predict through `torch.compile`: the estimator on a CPU, and the backbone on CUDA.
        raw_posterior: give the epistemic map of the paper's posterior, and ignore the width in the checkpoint.
        config_version: the version of this package's settings that the config was written for.
        **kwargs: the stock model's arguments.
    """

    def __init__(
        self,
        partial_checkpoint: bool = False,
        bfloat16: bool = False,
        compiled: bool = False,
        config_version: int = 1,
        raw_posterior: bool = False,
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
        self.partial_checkpoint, self.bfloat16, self.compiled = partial_checkpoint, bfloat16, compiled
        self.raw_posterior, self.width = raw_posterior, PosteriorWidth()
        # What the last checkpoint left unset and no training has touched since; None before either.
        self._mismatched: list[str] | None = None

    def init_weights(self) -> None:
        with explaining_downloads(self._backbone_settings), adapting_stem(self.backbone):
            super().init_weights()

    def _load_from_state_dict(self, state_dict: Mapping[str, Tensor], prefix: str, *args: Any) -> None:
        check_format_version(state_dict)
        # What these have now is not expected of the checkpoint.
        for module in self.modules():
            if isinstance(module, FittedScorer):
                module.reset()
        # What may be missing depends on whether training or prediction follows.
        loaded = {name.removeprefix(prefix): value for name, value in state_dict.items()}
        self._mismatched = mismatched_keys(self.state_dict(), loaded)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _begin_training_step(self) -> None:
        if not self.partial_checkpoint:
            check_can_train(self._mismatched or [])
        self._mismatched = []

    def extract_feat(self, inputs: Tensor) -> list[Tensor]:
        levels = mit_features(self.backbone, inputs) if is_stock_mit(self.backbone) else self.backbone(inputs)
        # timm's Swin family puts the channels last, and mmseg's wrapper leaves them there.
        if getattr(getattr(self.backbone, "timm_model", None), "output_fmt", None) == "NHWC":
            levels = [level.permute(0, 3, 1, 2) for level in levels]
        return self.neck(levels) if self.with_neck else levels

    @property
    def has_width(self) -> bool:
        """Whether the epistemic map has been given the size of the doubt that more labels would remove."""
        return self.width.is_ready(None) and not self.raw_posterior

    def _split(
        self, epistemic: Tensor, aleatoric: Tensor, log_variance: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The same two parts of a total at the model's width."""
        if not self.has_width:
            return epistemic, aleatoric
        wider = widened(epistemic, aleatoric, self.width.factor, log_variance)
        return wider, epistemic + aleatoric - wider

    def networks(self) -> Sequence[Any]:
        return [self]

    def _extract_for_prediction(self, network: Any, windows: Tensor, *args: Any) -> list[Tensor]:
        # On a CPU, the compiled network is slower than the plain one.
        return maybe_compile(network.extract_feat, self.compiled and not windows.is_cpu)(windows, *args)

    def _autocast(self, windows: Tensor) -> AbstractContextManager:
        return torch.autocast(windows.device.type, torch.bfloat16) if self.bfloat16 else nullcontext()

    def predict(
        self, inputs: Tensor, data_samples: list[SegDataSample] | None = None, keep_logits: bool = True
    ) -> list[SegDataSample]:
        """Add the labels and maps to each sample. Without `keep_logits` it gets no `seg_logits`."""
        check_can_predict(self._mismatched or [])
        samples = data_samples or [SegDataSample() for _ in inputs]
        for image, sample in zip(inputs[:, None], samples, strict=True):
            plan = WindowPlan.of_sample(image, sample)
            (block,) = predict_blocks(self, NetworkInput.of_tensor(image), plan, keep_logits)
            block.to_sample(sample)
        return samples
