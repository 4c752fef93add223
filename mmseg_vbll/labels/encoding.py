"""Moved."""
# ruff: noqa

from mmseg_vbll.labels.spec import USUAL_VOID, MaskEncoding
