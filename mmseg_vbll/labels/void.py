"""Moved."""
# ruff: noqa

from mmseg_vbll.labels.checks import hidden_foreground
