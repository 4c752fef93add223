"""What every Bayesian segmentation head shares: the last layer and its objective."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from mmseg.structures import SegDataSample
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, interpolate, linear

from mmseg_vbll.errors import ConfigError
from mmseg_vbll.functional.upsampled_softmax import BilinearResize
from mmseg_vbll.layers.novelty import Novelty
from mmseg_vbll.layers.posterior import PRIOR_NAMES, classification_posterior
from mmseg_vbll.models.heads.base import PosteriorHead
from mmseg_vbll.models.heads.losses import BoundLoss, default_loss


class BayesianHead(PosteriorHead):
    """A decode head with a posterior over its logits.

    Args:
        covariance: 'diagonal', 'lowrank' or 'dense'.
        rank: the rank of 'lowrank'.
        **kwargs: the variant's priors, and the arguments of PosteriorHead.
    """

    variant: str

    def __init__(self, covariance: str = "diagonal", rank: int = 4, **kwargs: Any) -> None:
        if 1 in (kwargs.get("out_channels"), kwargs.get("num_classes")):
            raise ConfigError(
                f"{type(self).__name__} needs a logit for each class, background included. "
                "For a binary task set num_classes=2 and out_channels=2."
            )
        priors = {name: kwargs.pop(name) for name in PRIOR_NAMES & kwargs.keys()}
        kwargs.setdefault("loss_decode", dict(type=default_loss(self.variant)))
        super().__init__(**kwargs)
        self.posterior = classification_posterior(
            self.variant, self.channels, self.num_classes, covariance, rank, **priors
        )
        widths = [self.in_channels] if isinstance(self.in_channels, int) else self.in_channels
        self.novelty = Novelty([self.channels, *widths])
        #: Gets each training batch's feature maps, and which of its pixels have labels.
        self.observer: Callable[[Sequence[Tensor], Tensor], None] | None = None
        self._check_losses()

    @property
    def _losses(self) -> list[Any]:
        return list(self.loss_decode) if isinstance(self.loss_decode, nn.ModuleList) else [self.loss_decode]

    def _check_losses(self) -> None:
        bounds = [loss for loss in self._losses if isinstance(loss, BoundLoss)]
        if len(bounds) != 1 or self.variant not in bounds[0].variants:
            raise ConfigError(
                f"{type(self).__name__} needs exactly one bound that holds for {self.variant}, but its losses "
                f"are {', '.join(type(loss).__name__ for loss in self._losses)}. "
                f"Set loss_decode=dict(type='{default_loss(self.variant)}'), alone or in a list with stock losses."
            )
        bounds[0].check_classes(self.num_classes)

    def feature_bands(self, inputs: Sequence[Tensor]) -> Iterator[Tensor]:
        """φ for prediction, in bands of rows from the top. A head may compute them one at a time."""
        yield self.features(inputs)

    def levels(self, inputs: Sequence[Tensor] | Tensor) -> list[Tensor]:
        """The backbone's maps that this head reads."""
        chosen = inputs if isinstance(inputs, Tensor) else self._transform_inputs(inputs)
        levels = [chosen] if isinstance(chosen, Tensor) else list(chosen)
        # A vision transformer may give each map with its class token.
        levels = [level if isinstance(level, Tensor) else level[0] for level in levels]
        widths = [level.shape[1] for level in levels]
        if widths != self.novelty.widths[1:]:
            raise ConfigError(
                f"The decode head has in_channels={self.in_channels}, but in_index={self.in_index} gives it "
                f"{widths} channels. Make them agree."
            )
        return levels

    def fit_novelty(self, rows: Tensor, weights: Tensor) -> None:
        """Learn from training pixels. A row holds φ, and then the features of each of `levels`."""
        logits = linear(rows[:, : self.channels], self.conv_seg.weight.flatten(1), self.conv_seg.bias)
        self.novelty.fit(rows, logits, weights)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        """The mean logits, as a stock head gives them."""
        return self.cls_seg(self.features(inputs))

    def loss(self, inputs: Sequence[Tensor], batch_data_samples: list[SegDataSample], train_cfg: Any) -> dict:
        return self.loss_by_features(self.features(inputs), batch_data_samples, inputs)

    def loss_by_features(
        self, features: Tensor, samples: list[SegDataSample], inputs: Sequence[Tensor] = ()
    ) -> dict[str, Tensor]:
        """The data term, any stock losses, each KL term, and the accuracy. `inputs` are the backbone's maps."""
        dataset_size = self._checked_dataset_size()
        logits = self.distribution(features)
        labels = self._stack_batch_gt(samples)[:, 0]
        labelled = labels != self.ignore_index
        if self.observer is not None and len(inputs):
            self.observer([features, *self.levels(inputs)], labelled)
        resize = BilinearResize((labels.shape[1], labels.shape[2]), self.align_corners)
        full_mean = functools.cache(lambda: resize(logits.mean))
        weight = None if self.sampler is None else self.sampler.sample(full_mean(), labels[:, None])

        terms: dict[str, Tensor] = {}
        for loss in self._losses:
            if isinstance(loss, BoundLoss):
                with torch.autocast(features.device.type, enabled=False):
                    value = loss(logits, labels, weight, self.ignore_index, resize=resize)
                mask = adaptive_avg_pool2d(labelled.float(), (features.shape[2], features.shape[3]))
                for name, kl in self.posterior.kl_terms(self.conv_seg, logits, mask).items():
                    terms[f"loss_kl_{name}"] = loss.loss_weight / dataset_size * kl
            else:
                value = loss(full_mean(), labels, weight=weight, ignore_index=self.ignore_index)
            terms[loss.loss_name] = terms.get(loss.loss_name, 0) + value
        return {**terms, "acc_seg": _accuracy(logits.mean, labels, labelled)}


@torch.no_grad()
def _accuracy(mean: Tensor, labels: Tensor, labelled: Tensor) -> Tensor:
    # Only logged, so it resizes the winning class and not K logits.
    winners = interpolate(mean.max(1, keepdim=True).indices.float(), labels.shape[1:], mode="nearest-exact")
    return 100 * ((winners[:, 0] == labels) & labelled).sum() / labelled.sum().clamp(min=1)
