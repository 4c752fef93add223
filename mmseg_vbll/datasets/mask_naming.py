"""Moved to settings.py."""

from mmseg_vbll.datasets.settings import MaskNaming  # noqa: F401
