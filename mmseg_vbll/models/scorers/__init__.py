"""Scorers, which compute every map but the entropies and the confidence. Importing one registers it."""

from mmseg_vbll.models.scorers.base import Maps, Scorer
from mmseg_vbll.models.scorers.max_logit import MaxLogitScorer
from mmseg_vbll.models.scorers.novelty import NoveltyScorer

__all__ = ["Maps", "MaxLogitScorer", "NoveltyScorer", "Scorer"]
