"""Decode heads, losses, the segmentor and test-time augmentation, registered with mmseg."""

from mmseg_vbll.models.depth_estimator import UncertaintyDepthEstimator
from mmseg_vbll.models.depth_head import VBLLDepthHead
from mmseg_vbll.models.losses import (
    JensenBoundLoss,
    KnowlesMinkaBoundLoss,
    MarginalBoundLoss,
    SemiMonteCarloBoundLoss,
)
from mmseg_vbll.models.segformer_heads import (
    HetVBLLSegformerHead,
    LinearSegformerHead,
    TVBLLSegformerHead,
    VBLLSegformerHead,
)
from mmseg_vbll.models.segmentor import UncertaintyEncoderDecoder
from mmseg_vbll.models.tta import UncertaintyTTAModel
from mmseg_vbll.models.wrapper_head import VBLLWrapperHead

__all__ = [
    "HetVBLLSegformerHead",
    "JensenBoundLoss",
    "KnowlesMinkaBoundLoss",
    "LinearSegformerHead",
    "MarginalBoundLoss",
    "SemiMonteCarloBoundLoss",
    "TVBLLSegformerHead",
    "UncertaintyDepthEstimator",
    "UncertaintyEncoderDecoder",
    "UncertaintyTTAModel",
    "VBLLDepthHead",
    "VBLLSegformerHead",
    "VBLLWrapperHead",
]
