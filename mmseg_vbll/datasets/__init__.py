"""Datasets registered with mmseg, and the readers and checks behind them."""

from mmseg_vbll.datasets.band_jitter import RandomBandJitter
from mmseg_vbll.datasets.camvid import CamVidDataset
from mmseg_vbll.datasets.cityscapes import CityscapesLabelIdsDataset
from mmseg_vbll.datasets.exported import ExportDataset
from mmseg_vbll.datasets.folder import FolderSegDataset
from mmseg_vbll.datasets.segment_me_if_you_can import SegmentMeIfYouCanDataset
from mmseg_vbll.datasets.transforms import LoadScaledImage

__all__ = [
    "CamVidDataset",
    "CityscapesLabelIdsDataset",
    "ExportDataset",
    "FolderSegDataset",
    "LoadScaledImage",
    "RandomBandJitter",
    "SegmentMeIfYouCanDataset",
]
