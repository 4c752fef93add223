"""Workarounds for mmseg, mmengine and mmcv-lite, each with its cause. Importing this changes nothing."""

from mmseg_vbll.compat.quiet import hide_routine_warnings

__all__ = ["hide_routine_warnings"]
