"""What `unfamiliar` compares a new image with."""

from torch import Tensor
from torch.nn import Module

from mmseg_vbll.models.scorers.fitted import FittedScorer


class FamiliarityScorer(FittedScorer):
    """Holds the `unfamiliarity` of each held-out image. It has no map of its own."""

    state = ("held_out",)
    held_out: Tensor


def held_out_scores(model: Module) -> list[float]:
    """Empty for a model that was never compared with held-out images."""
    scorers = (module for module in model.modules() if isinstance(module, FamiliarityScorer))
    return next((scorer.held_out.tolist() for scorer in scorers if scorer.is_ready(None)), [])
