"""Moved."""
# ruff: noqa

from mmseg_vbll.labels.checks import palette_clash, palette_problems
