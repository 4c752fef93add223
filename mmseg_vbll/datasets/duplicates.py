"""Moved to io/duplicates.py."""

from mmseg_vbll.io.duplicates import thumbnail_of  # noqa: F401
