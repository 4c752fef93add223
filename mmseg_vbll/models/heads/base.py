"""The base class of the Bayesian segmentation and depth heads, which notices a Runner that lacks VBLLHook."""

import warnings
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from mmengine.logging import MessageHub, MMLogger
from mmseg.models import SegTTAModel
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.registry import MODELS
from torch import Tensor, nn

from mmseg_vbll.compat.configs import parse_config_text, registered_class
from mmseg_vbll.errors import ConfigError
from mmseg_vbll.functional import LogitDistribution
from mmseg_vbll.layers.posterior import Posterior

#: VBLLHook sets this in its Runner's MessageHub, which is all that a model can see of the Runner.
HOOK_PRESENT = "vbll_hook"
STOCK_TTA_ERROR = (
    "SegTTAModel merges only labels, and would leave the maps of one view. "
    "Set tta_model=dict(type='UncertaintyTTAModel')."
)
_ADD_HOOK = (
    'Add vbll=dict(type="VBLLHook") to default_hooks in the config, or give the script '
    "--cfg-options default_hooks.vbll.type=VBLLHook. `mmseg-vbll train` and `mmseg-vbll test` add it themselves."
)


class PosteriorHead(BaseDecodeHead):
    """A decode head whose `conv_seg` is the mean of a posterior, which a subclass builds.

    Args:
        effective_pixels: how many independent pixels a training image is worth.
        dataset_size: |D|. By default VBLLHook sets it to `effective_pixels` times the number of training images.
        **kwargs: the stock head's arguments.
    """

    posterior: Posterior

    def __init__(self, effective_pixels: float = 1000, dataset_size: float | None = None, **kwargs: Any) -> None:
        for name, value in (("effective_pixels", effective_pixels), ("dataset_size", dataset_size)):
            if value is not None and not value > 0:
                raise ConfigError(f"{name}={value} is not positive. Choose a value above 0.")
        with warnings.catch_warnings():
            # mmseg would advise on a sigmoid, which no head here has, and warn of a call of its own.
            warnings.filterwarnings("ignore", "For binary segmentation|threshold is not defined|``build_loss``")
            super().__init__(**kwargs)
        self.effective_pixels = effective_pixels
        self.dataset_size = dataset_size
        # An interrupted Runner's hub still says that its loop runs, so ignore a loop that began before this head.
        hub = MessageHub.get_current_instance()
        self._ignored_hub = hub.instance_name if hub.get_info("loop_stage") else None

    def posterior_parameters(self) -> list[nn.Parameter]:
        """Return the variational parameters. Their priors regularise them, so they get no weight decay."""
        return [*self.conv_seg.parameters(), *self.posterior.parameters(), *self.loss_decode.parameters()]

    @abstractmethod
    def features(self, inputs: Sequence[Tensor]) -> Tensor:
        """Return φ, the N×C×h×w input of the last layer."""

    def distribution(self, features: Tensor) -> LogitDistribution:
        """Return the distribution of the logits. Dropout affects only the mean, not the variances."""
        is_stock_layer = type(self).cls_seg is BaseDecodeHead.cls_seg and type(self.conv_seg) is nn.Conv2d
        drops = self.dropout is not None and self.dropout.training
        if is_stock_layer and not drops and self.posterior.can_fuse(features):
            return self.posterior.fused(features, self.conv_seg)
        return self.posterior(features, self.cls_seg(features))

    def _hub_lacking_hook(self, *stages: str) -> MessageHub | None:
        """Return the current Runner's hub if it is in one of these loops, and has no VBLLHook."""
        hub = MessageHub.get_current_instance()
        is_running = hub.get_info("loop_stage") in stages and hub.instance_name != self._ignored_hub
        return hub if is_running and not hub.get_info(HOOK_PRESENT) else None

    def _checked_dataset_size(self) -> float:
        """Return |D| for a training step. Raises ConfigError if nothing has set the head up for training."""
        if hub := self._hub_lacking_hook("train"):
            hub.pop_info("loop_stage")  # The error ends that loop.
            raise ConfigError(
                f"{type(self).__name__} cannot train without VBLLHook, which sets |D|, exempts the posterior from "
                f"weight decay, and fits novelty. {_ADD_HOOK}"
            )
        if self.dataset_size is None:
            raise ConfigError(
                f"{type(self).__name__} is training outside mmengine's Runner, so it cannot see the training "
                "set. Set dataset_size to the number of images times effective_pixels."
            )
        return self.dataset_size

    def train(self, mode: bool = True) -> "PosteriorHead":
        # The test and validation loops call `eval` just before their first batch.
        if not mode and (hub := self._hub_lacking_hook("val", "test")):
            model = parse_config_text(hub.get_info("cfg")).get("model") or {}
            if issubclass(registered_class(model, MODELS), SegTTAModel):
                hub.pop_info("loop_stage")
                raise ConfigError(STOCK_TTA_ERROR)
            MMLogger.get_current_instance().warning(
                "Without VBLLHook nothing checks the masks, or that the config has the checkpoint's classes and "
                f"normalisation. {_ADD_HOOK}"
            )
        return super().train(mode)
