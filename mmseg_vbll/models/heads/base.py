"""What the segmentation and depth heads share: a posterior around `conv_seg`, and its tie to the Runner."""

import warnings
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from torch import Tensor, nn

from mmseg_vbll.compat.runner import calling_runner, give_parameters_own_groups
from mmseg_vbll.errors import ConfigError
from mmseg_vbll.functional import LogitDistribution
from mmseg_vbll.layers.posterior import Posterior
from mmseg_vbll.models.training_setup import TrainingSetup


class PosteriorHead(BaseDecodeHead):
    """A decode head whose `conv_seg` is the mean of a posterior, which a subclass builds.

    Args:
        effective_pixels: how many independent pixels a training image is worth.
        dataset_size: |D|. By default it is `effective_pixels` times the length of the training set.
        **kwargs: the stock head's arguments.
    """

    posterior: Posterior

    def __init__(self, effective_pixels: float = 1000, dataset_size: float | None = None, **kwargs: Any) -> None:
        for name, value in (("effective_pixels", effective_pixels), ("dataset_size", dataset_size)):
            if value is not None and not value > 0:
                raise ConfigError(f"{name}={value} counts no data. Choose a value above 0.")
        with warnings.catch_warnings():
            # mmseg would advise on a sigmoid, which no head here has, and warn of a call of its own.
            warnings.filterwarnings("ignore", "For binary segmentation|threshold is not defined|``build_loss``")
            super().__init__(**kwargs)
        self.effective_pixels = effective_pixels
        self.dataset_size = dataset_size
        self._runner_checked = False
        give_parameters_own_groups(calling_runner())

    def init_weights(self) -> None:
        super().init_weights()
        # The Runner calls this once it has a dataset and an optimiser, and before it loads a checkpoint.
        runner = calling_runner()
        if runner is not None:
            TrainingSetup.attach(runner, self)
            self._runner_checked = True

    def posterior_parameters(self) -> list[nn.Parameter]:
        """The variational parameters, which their priors regularise in place of weight decay."""
        return [*self.conv_seg.parameters(), *self.posterior.parameters(), *self.loss_decode.parameters()]

    @abstractmethod
    def features(self, inputs: Sequence[Tensor]) -> Tensor:
        """φ, the N×C×h×w input of the last layer."""

    def distribution(self, features: Tensor) -> LogitDistribution:
        """Dropout acts on the mean alone, so that the variances are learned on the features they will see."""
        return self.posterior(features, self.cls_seg(features))

    def _checked_dataset_size(self) -> float:
        """|D|, for a training step."""
        if not self._runner_checked and calling_runner() is not None:
            raise ConfigError(
                f"init_weights() was called before Runner.train(), so {type(self).__name__} could not set up "
                "|D|, weight decay and clipping. Leave that call to the Runner."
            )
        self._runner_checked = True
        if self.dataset_size is None:
            raise ConfigError(
                f"{type(self).__name__} is training outside mmengine's Runner, so it cannot see the training "
                "set. Set dataset_size to the number of images times effective_pixels."
            )
        return self.dataset_size
