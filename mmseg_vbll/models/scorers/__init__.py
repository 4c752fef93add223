"""Scorers, which compute every map but the entropies and the confidence. Importing one registers it."""

from mmseg_vbll.models.scorers.base import Maps, Scorer
from mmseg_vbll.models.scorers.fitted import FittedScorer
from mmseg_vbll.models.scorers.max_logit import MaxLogitScorer
from mmseg_vbll.models.scorers.novelty import NoveltyScorer
from mmseg_vbll.models.scorers.patch_distance import PatchDistanceScorer
from mmseg_vbll.models.scorers.unknown import UnknownScorer

__all__ = [
    "FittedScorer",
    "Maps",
    "MaxLogitScorer",
    "NoveltyScorer",
    "PatchDistanceScorer",
    "Scorer",
    "UnknownScorer",
]
