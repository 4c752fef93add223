"""What held-out images were like, which `unfamiliar` and `expected_dice` compare a new image with."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.nn import Module

from mmseg_vbll.models.scorers.fitted import FittedScorer


class HeldOut(NamedTuple):
    """Each held-out image's `unfamiliarity`, and each class's probability of being `absent` from such an image."""

    unfamiliarity: Sequence[float] = ()
    absent: Sequence[float] | float = 0.5


class FamiliarityScorer(FittedScorer):
    """Keeps `HeldOut` in the checkpoint. It has no map of its own."""

    mean_only = True
    state = HeldOut._fields
    unfamiliarity: Tensor
    absent: Tensor


def held_out_of(model: Module) -> HeldOut:
    """The defaults, for a model that was never compared with held-out images."""
    for module in model.modules():
        if isinstance(module, FamiliarityScorer) and module.is_ready(None):
            return HeldOut(module.unfamiliarity.tolist(), module.absent.tolist())
    return HeldOut()
