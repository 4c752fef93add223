"""The base class of the Bayesian segmentation and depth heads."""

import warnings
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from torch import Tensor, nn

from mmseg_vbll.compat import legacy_runner
from mmseg_vbll.errors import ConfigError
from mmseg_vbll.functional import LogitDistribution
from mmseg_vbll.layers.posterior import Posterior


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
        self._runner_checked = False
        legacy_runner.on_head_built()

    def init_weights(self) -> None:
        super().init_weights()
        legacy_runner.on_head_initialised(self)

    def posterior_parameters(self) -> list[nn.Parameter]:
        """Return the variational parameters. Their priors regularise them, so they get no weight decay."""
        return [*self.conv_seg.parameters(), *self.posterior.parameters(), *self.loss_decode.parameters()]

    @abstractmethod
    def features(self, inputs: Sequence[Tensor]) -> Tensor:
        """Return φ, the N×C×h×w input of the last layer."""

    def distribution(self, features: Tensor) -> LogitDistribution:
        """Return the distribution of the logits. Dropout affects only the mean, not the variances."""
        is_stock_layer = type(self).cls_seg is BaseDecodeHead.cls_seg and type(self.conv_seg) is nn.Conv2d
        drops_channels = self.dropout is None or type(self.dropout) is nn.Dropout2d
        if not (is_stock_layer and drops_channels and self.posterior.can_fuse(features)):
            return self.posterior(features, self.cls_seg(features))
        ones = self.conv_seg.weight.new_ones(*features.shape[:2], 1, 1)
        kept = None if self.dropout is None else self.dropout(ones).flatten(1)
        return self.posterior.fused(features, self.conv_seg, kept)

    def _checked_dataset_size(self) -> float:
        """Return |D| for a training step, or raise ConfigError if nothing has set it."""
        if not self._runner_checked:
            legacy_runner.on_first_training_step()
            self._runner_checked = True
        if self.dataset_size is None:
            raise ConfigError(
                f"{type(self).__name__} is training outside mmengine's Runner, so it cannot see the training "
                "set. Set dataset_size to the number of images times effective_pixels."
            )
        return self.dataset_size
