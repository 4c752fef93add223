"""Moved to blocks.py."""

from mmseg_vbll.evaluation.blocks import probability_blocks as read_pixels  # noqa: F401
