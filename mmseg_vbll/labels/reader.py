"""Moved."""
# ruff: noqa

from mmseg_vbll.labels.checks import only_mask, second_masks, shared_masks
from mmseg_vbll.labels.mask_file import ImageInfo, read_aligned


def read_mask_of(image, source, size, turn, orientation, valid=None):
    return read_aligned(ImageInfo(image, size, turn, valid), source, orientation)
