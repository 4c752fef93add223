"""Moved."""
# ruff: noqa

from mmseg_vbll.io.annotations.shapes import ShapeAnnotation, VOID
