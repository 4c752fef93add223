"""Decode heads, losses, the segmentor and test-time augmentation, registered with mmseg."""

from mmseg_vbll.models.backbones.frozen import FrozenDinov2
from mmseg_vbll.models.heads.depth import VBLLDepthHead
from mmseg_vbll.models.heads.detail import VBLLDetailHead
from mmseg_vbll.models.heads.losses import (
    JensenBoundLoss,
    KnowlesMinkaBoundLoss,
    MarginalBoundLoss,
    SemiMonteCarloBoundLoss,
)
from mmseg_vbll.models.heads.segformer import (
    HetVBLLSegformerHead,
    LinearSegformerHead,
    TVBLLSegformerHead,
    VBLLSegformerHead,
)
from mmseg_vbll.models.heads.wrapper import VBLLAddedLayerHead, VBLLWrapperHead
from mmseg_vbll.models.scorers import MaxLogitScorer, NoveltyScorer, PatchDistanceScorer, Scorer, UnknownScorer
from mmseg_vbll.models.segmentors.depth import UncertaintyDepthEstimator
from mmseg_vbll.models.segmentors.encoder_decoder import UncertaintyEncoderDecoder
from mmseg_vbll.models.segmentors.second_opinion import SecondOpinionEncoderDecoder
from mmseg_vbll.models.segmentors.tta import UncertaintyTTAModel

__all__ = [
    "FrozenDinov2",
    "HetVBLLSegformerHead",
    "JensenBoundLoss",
    "KnowlesMinkaBoundLoss",
    "LinearSegformerHead",
    "MarginalBoundLoss",
    "MaxLogitScorer",
    "NoveltyScorer",
    "PatchDistanceScorer",
    "Scorer",
    "SecondOpinionEncoderDecoder",
    "SemiMonteCarloBoundLoss",
    "TVBLLSegformerHead",
    "UncertaintyDepthEstimator",
    "UncertaintyEncoderDecoder",
    "UncertaintyTTAModel",
    "UnknownScorer",
    "VBLLAddedLayerHead",
    "VBLLDepthHead",
    "VBLLDetailHead",
    "VBLLSegformerHead",
    "VBLLWrapperHead",
]
