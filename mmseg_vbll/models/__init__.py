"""Decode heads, losses, the segmentor and test-time augmentation, registered with mmseg."""

from mmseg_vbll.models.losses import JensenBoundLoss, KnowlesMinkaBoundLoss, SemiMonteCarloBoundLoss
from mmseg_vbll.models.segformer_heads import HetVBLLSegformerHead, TVBLLSegformerHead, VBLLSegformerHead
from mmseg_vbll.models.segmentor import UncertaintyEncoderDecoder
from mmseg_vbll.models.tta import UncertaintyTTAModel

__all__ = [
    "HetVBLLSegformerHead",
    "JensenBoundLoss",
    "KnowlesMinkaBoundLoss",
    "SemiMonteCarloBoundLoss",
    "TVBLLSegformerHead",
    "UncertaintyEncoderDecoder",
    "UncertaintyTTAModel",
    "VBLLSegformerHead",
]
