"""Moved."""
# ruff: noqa

from mmseg_vbll.labels.by_name import drafts_among, export_spec, join_drafts, without_drafts
