"""Moved."""
# ruff: noqa

from mmseg_vbll.io.annotations.annotation_set import split_of
from mmseg_vbll.io.annotations import AnnotationSet
