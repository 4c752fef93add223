"""Moved."""
# ruff: noqa

from mmseg_vbll.labels.checks import only_mask, second_masks, shared_masks
