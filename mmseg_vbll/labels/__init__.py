"""What the values in masks mean, which mask goes with which image, and the only mask reader."""

from mmseg_vbll.labels.encoding import MaskEncoding
from mmseg_vbll.labels.mask_file import read_mask
from mmseg_vbll.labels.sources import LabelSet, export_at, find_labels
from mmseg_vbll.labels.spec import MaskSpec

__all__ = ["LabelSet", "MaskEncoding", "MaskSpec", "export_at", "find_labels", "read_mask"]
