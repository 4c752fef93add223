"""Moved."""
# ruff: noqa

from mmseg_vbll.labels.by_name import is_placeholder
