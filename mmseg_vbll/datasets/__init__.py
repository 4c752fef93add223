"""Datasets registered with mmseg."""

from mmseg_vbll.datasets.camvid import CamVidDataset
from mmseg_vbll.datasets.cityscapes import CityscapesLabelIdsDataset

__all__ = ["CamVidDataset", "CityscapesLabelIdsDataset"]
