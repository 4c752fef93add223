"""Decode heads, losses, the segmentor and test-time augmentation, registered with mmseg."""

from mmseg_vbll.models.heads.added_layer import VBLLAddedLayerHead
from mmseg_vbll.models.heads.depth import VBLLDepthHead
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
from mmseg_vbll.models.heads.wrapper import VBLLWrapperHead
from mmseg_vbll.models.scorers import MaxLogitScorer, NoveltyScorer, Scorer
from mmseg_vbll.models.segmentors.depth import UncertaintyDepthEstimator
from mmseg_vbll.models.segmentors.encoder_decoder import UncertaintyEncoderDecoder
from mmseg_vbll.models.segmentors.tta import UncertaintyTTAModel

__all__ = [
    "HetVBLLSegformerHead",
    "JensenBoundLoss",
    "KnowlesMinkaBoundLoss",
    "LinearSegformerHead",
    "MarginalBoundLoss",
    "MaxLogitScorer",
    "NoveltyScorer",
    "Scorer",
    "SemiMonteCarloBoundLoss",
    "TVBLLSegformerHead",
    "UncertaintyDepthEstimator",
    "UncertaintyEncoderDecoder",
    "UncertaintyTTAModel",
    "VBLLAddedLayerHead",
    "VBLLDepthHead",
    "VBLLSegformerHead",
    "VBLLWrapperHead",
]
