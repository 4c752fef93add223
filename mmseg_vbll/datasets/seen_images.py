"""Moved to wrappers.py."""

from mmseg_vbll.datasets.wrappers import Entry, image_paths, unseen  # noqa: F401
