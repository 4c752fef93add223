"""What every Bayesian decode head shares: the last layer and its objective."""

import functools
import warnings
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.structures import SegDataSample
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, interpolate

from mmseg_vbll.compat.runner import calling_runner
from mmseg_vbll.errors import ConfigError
from mmseg_vbll.functional import LogitDistribution
from mmseg_vbll.layers.posterior import PRIOR_NAMES, classification_posterior
from mmseg_vbll.models.losses import BoundLoss
from mmseg_vbll.models.training_setup import TrainingSetup


class BayesianHead(BaseDecodeHead):
    """A decode head whose `conv_seg` is the mean of a posterior.

    Args:
        covariance: 'diagonal', 'lowrank' or 'dense'.
        rank: the rank of 'lowrank'.
        effective_pixels: how many independent pixels a training image is worth.
        dataset_size: |D|. By default it is `effective_pixels` times the length of the training set.
        **kwargs: the variant's priors, and the stock head's arguments.
    """

    variant: str

    def __init__(
        self,
        covariance: str = "diagonal",
        rank: int = 4,
        effective_pixels: float = 1000,
        dataset_size: float | None = None,
        **kwargs: Any,
    ) -> None:
        if 1 in (kwargs.get("out_channels"), kwargs.get("num_classes")):
            raise ConfigError(
                f"{type(self).__name__} needs a logit for each class, background included. "
                "For a binary task set num_classes=2 and out_channels=2."
            )
        for name, value in (("effective_pixels", effective_pixels), ("dataset_size", dataset_size)):
            if value is not None and not value > 0:
                raise ConfigError(f"{name}={value} counts no data. Choose a value above 0.")
        priors = {name: kwargs.pop(name) for name in PRIOR_NAMES & kwargs.keys()}
        kwargs.setdefault("loss_decode", dict(type=self._default_loss))
        with warnings.catch_warnings():
            # mmseg would recommend the setting that is refused above, and warn of a call of its own.
            warnings.filterwarnings("ignore", "For binary segmentation|``build_loss``")
            super().__init__(**kwargs)
        self.posterior = classification_posterior(
            self.variant, self.channels, self.num_classes, covariance, rank, **priors
        )
        self.effective_pixels = effective_pixels
        self.dataset_size = dataset_size
        self._runner_checked = False
        self._check_losses()

    @property
    def _default_loss(self) -> str:
        return "JensenBoundLoss" if self.variant == "vbll" else "KnowlesMinkaBoundLoss"

    @property
    def _losses(self) -> list[Any]:
        return list(self.loss_decode) if isinstance(self.loss_decode, nn.ModuleList) else [self.loss_decode]

    def _check_losses(self) -> None:
        bounds = [loss for loss in self._losses if isinstance(loss, BoundLoss)]
        if len(bounds) != 1 or self.variant not in bounds[0].variants:
            raise ConfigError(
                f"{type(self).__name__} needs exactly one bound that holds for {self.variant}, but its losses "
                f"are {', '.join(type(loss).__name__ for loss in self._losses)}. "
                f"Set loss_decode=dict(type='{self._default_loss}'), alone or in a list with stock losses."
            )
        bounds[0].check_classes(self.num_classes)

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

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        """The mean logits, as a stock head gives them."""
        return self.cls_seg(self.features(inputs))

    def distribution(self, features: Tensor) -> LogitDistribution:
        """Dropout acts on the mean alone, so that the variances are learned on the features they will see."""
        return self.posterior(features, self.cls_seg(features))

    def loss(self, inputs: Sequence[Tensor], batch_data_samples: list[SegDataSample], train_cfg: Any) -> dict:
        return self.loss_by_features(self.features(inputs), batch_data_samples)

    def loss_by_features(self, features: Tensor, samples: list[SegDataSample]) -> dict[str, Tensor]:
        """The data term, any stock losses, each KL term, and the accuracy."""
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
        logits = self.distribution(features)
        labels = self._stack_batch_gt(samples)[:, 0]
        labelled = labels != self.ignore_index
        resize = functools.partial(
            interpolate, size=labels.shape[1:], mode="bilinear", align_corners=self.align_corners
        )
        full_mean = functools.cache(lambda: resize(logits.mean))
        weight = None if self.sampler is None else self.sampler.sample(full_mean(), labels[:, None])

        terms: dict[str, Tensor] = {}
        for loss in self._losses:
            if isinstance(loss, BoundLoss):
                with torch.autocast(features.device.type, enabled=False):
                    value = loss(logits, labels, weight, self.ignore_index, resize=resize)
                mask = adaptive_avg_pool2d(labelled.float(), (features.shape[2], features.shape[3]))
                for name, kl in self.posterior.kl_terms(self.conv_seg, logits, mask).items():
                    terms[f"loss_kl_{name}"] = loss.loss_weight / self.dataset_size * kl
            else:
                value = loss(full_mean(), labels, weight=weight, ignore_index=self.ignore_index)
            terms[loss.loss_name] = terms.get(loss.loss_name, 0) + value
        return {**terms, "acc_seg": _accuracy(logits.mean, labels, labelled)}


@torch.no_grad()
def _accuracy(mean: Tensor, labels: Tensor, labelled: Tensor) -> Tensor:
    # Only logged, so it resizes the winning class and not K logits.
    winners = interpolate(mean.max(1, keepdim=True).indices.float(), labels.shape[1:], mode="nearest-exact")
    return 100 * ((winners[:, 0] == labels) & labelled).sum() / labelled.sum().clamp(min=1)
