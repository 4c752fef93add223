"""The data term of the objective, as mmseg losses. The head adds the KL terms."""

from typing import Any

import torch
from mmseg.models.losses.utils import get_class_weight
from mmseg.registry import MODELS
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from mmseg_vbll.errors import ConfigError
from mmseg_vbll.functional import LogitDistribution
from mmseg_vbll.functional.bounds import Resize, same_size
from mmseg_vbll.layers import JensenBound, KnowlesMinkaBound, MarginalBound, SemiMonteCarloBound
from mmseg_vbll.layers.posterior import VARIANTS


class BoundLoss(nn.Module):
    """The negative of a bound, as a weighted mean over the labelled pixels.

    Args:
        bound: gives one value for each pixel.
        loss_weight: scales this term and the head's KL terms alike, so that |D| keeps its meaning.
        class_weight: a weight for each class, or the path of a file that holds them.
        loss_name: the name in the log.
        use_sigmoid: must be False. It is accepted because stock base configs set it.
    """

    #: The variants for which the bound holds.
    variants: tuple[str, ...]
    class_weight: Tensor | None

    def __init__(
        self,
        bound: nn.Module,
        loss_weight: float = 1.0,
        class_weight: list[float] | str | None = None,
        loss_name: str = "loss_bound",
        use_sigmoid: bool = False,
    ) -> None:
        super().__init__()
        if use_sigmoid:
            raise ConfigError(
                f"{type(self).__name__} is a softmax loss, and has no sigmoid form. Set use_sigmoid=False."
            )
        if "loss" not in loss_name:
            raise ConfigError(f"mmengine would not optimise {loss_name!r}. Put 'loss' in loss_name.")
        self.bound, self.loss_weight, self.loss_name = bound, loss_weight, loss_name
        weights = get_class_weight(class_weight)
        weights = None if weights is None else torch.tensor(weights, dtype=torch.float32)
        self.register_buffer("class_weight", weights, persistent=False)

    def check_classes(self, num_classes: int) -> None:
        """Refuse settings that do not fit the head."""
        if self.class_weight is not None and len(self.class_weight) != num_classes:
            raise ConfigError(
                f"class_weight has {len(self.class_weight)} values for {num_classes} classes. Give one for each."
            )

    def _scored_pixels(self, logits: LogitDistribution, labels: Tensor) -> tuple:
        """An index of the pixels that the mean is taken over. An empty one means all."""
        return ()

    def forward(
        self,
        logits: LogitDistribution | Tensor,
        labels: Tensor,
        weight: Tensor | None = None,
        ignore_index: int = 255,
        reduction_override: str | None = None,
        resize: Resize = same_size,
    ) -> Tensor:
        """`labels` and a sampler's `weight` are N×H×W. `resize` brings the logits to that size."""
        labelled = labels != ignore_index
        labels = labels * labelled
        pixel_weights = labelled.float() if weight is None else labelled * weight.float()
        if self.class_weight is not None:
            pixel_weights = pixel_weights * self.class_weight[labels]

        if isinstance(logits, LogitDistribution):
            if reduction_override is None and (scored := self._scored_pixels(logits, labels)):
                labels, pixel_weights, resize_all = labels[scored], pixel_weights[scored], resize
                resize = lambda values: resize_all(values)[scored]  # noqa: E731
            losses = -self.bound(logits, labels, resize)
        elif reduction_override == "none":
            # OHEMPixelSampler ranks pixels by calling the head's losses on the mean logits.
            losses = cross_entropy(logits, labels, reduction="none")
        else:
            raise ConfigError(
                f"{type(self).__name__} got plain logits, so its head is not Bayesian. "
                "Use one such as HetVBLLSegformerHead or VBLLWrapperHead."
            )
        losses = self.loss_weight * losses * pixel_weights
        if reduction_override == "none":
            return losses
        return losses.sum() if reduction_override == "sum" else losses.sum() / pixel_weights.sum().clamp(min=1e-12)


@MODELS.register_module()
class JensenBoundLoss(BoundLoss):
    """The loss of VBLL."""

    variants = ("vbll",)

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(JensenBound(), **kwargs)


@MODELS.register_module()
class SemiMonteCarloBoundLoss(BoundLoss):
    """A loss for t-VBLL and Het-VBLL that draws Σ `samples` times for each pixel of the feature map."""

    variants = ("t-vbll", "het-vbll")

    def __init__(self, samples: int = 1, **kwargs: Any) -> None:
        super().__init__(SemiMonteCarloBound(samples), **kwargs)


@MODELS.register_module()
class KnowlesMinkaBoundLoss(BoundLoss):
    """The sampling-free loss for t-VBLL and Het-VBLL. `alpha` is one value, or one for each class."""

    variants = ("t-vbll", "het-vbll")
    bound: KnowlesMinkaBound

    def __init__(self, alpha: float | list[float] = 0.1, learn_alpha: bool = True, **kwargs: Any) -> None:
        super().__init__(KnowlesMinkaBound(alpha, learn_alpha), **kwargs)

    def check_classes(self, num_classes: int) -> None:
        super().check_classes(num_classes)
        if len(self.bound.alpha) not in (1, num_classes):
            raise ConfigError(
                f"alpha has {len(self.bound.alpha)} values for {num_classes} classes. Give one, or one for each."
            )


@MODELS.register_module()
class MarginalBoundLoss(BoundLoss):
    """The loss with which Σ learns where labels are noisy. It draws the logit noise `samples` times."""

    variants = VARIANTS

    def __init__(self, samples: int = 16, **kwargs: Any) -> None:
        super().__init__(MarginalBound(samples), **kwargs)

    def _scored_pixels(self, logits: LogitDistribution, labels: Tensor) -> tuple:
        """A randomly shifted grid at the feature map's resolution. Sampling at every pixel takes gigabytes."""
        sizes = zip(labels.shape[1:], logits.mean.shape[2:], strict=True)
        strides = [max(1, fine // coarse) for fine, coarse in sizes]
        return (..., *(slice(int(torch.randint(stride, ())), None, stride) for stride in strides))


def default_loss(variant: str) -> str:
    """Return the registered name of the paper's bound for that variant."""
    return "JensenBoundLoss" if variant == "vbll" else "KnowlesMinkaBoundLoss"
