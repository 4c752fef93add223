"""What the values in masks mean, which mask goes with which image, and the only mask reader."""

from mmseg_vbll.labels.label_set import LabelSet, annotations_at, find_labels, has_labels
from mmseg_vbll.labels.mask_file import ImageInfo, read_mask
from mmseg_vbll.labels.spec import MaskEncoding, MaskSpec

__all__ = [
    "ImageInfo",
    "LabelSet",
    "MaskEncoding",
    "MaskSpec",
    "annotations_at",
    "find_labels",
    "has_labels",
    "read_mask",
]
