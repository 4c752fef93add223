"""Moved."""
# ruff: noqa

from mmseg_vbll.io.decoding import is_tiff
