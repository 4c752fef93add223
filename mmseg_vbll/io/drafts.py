"""Moved."""
# ruff: noqa

from mmseg_vbll.io.annotations import Draft, write_drafts, DRAFT_FORMATS as FORMATS
