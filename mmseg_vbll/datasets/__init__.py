"""Datasets and pipeline steps, registered with mmseg."""

from mmseg_vbll.datasets.export import ExportDataset
from mmseg_vbll.datasets.folder import FolderSegDataset
from mmseg_vbll.datasets.public import CamVidDataset, CityscapesLabelIdsDataset, SegmentMeIfYouCanDataset
from mmseg_vbll.datasets.transforms import LoadScaledImage, RandomBandJitter

__all__ = [
    "CamVidDataset",
    "CityscapesLabelIdsDataset",
    "ExportDataset",
    "FolderSegDataset",
    "LoadScaledImage",
    "RandomBandJitter",
    "SegmentMeIfYouCanDataset",
]
