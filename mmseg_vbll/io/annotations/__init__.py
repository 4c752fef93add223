"""The formats of labelling tools. Every reader gives an `AnnotationSet`, and every writer takes `Draft`s."""

from mmseg_vbll.io.annotations.annotation_set import UNDRAWN, AnnotationSet
from mmseg_vbll.io.annotations.drafts import Draft, DraftList
from mmseg_vbll.io.annotations.formats import DRAFT_FORMATS, READERS, TITLES, find_annotations, write_drafts
from mmseg_vbll.io.annotations.mask_folders import is_annotation_mask
from mmseg_vbll.io.annotations.shapes import ShapeAnnotation

__all__ = [
    "DRAFT_FORMATS",
    "READERS",
    "TITLES",
    "UNDRAWN",
    "AnnotationSet",
    "Draft",
    "DraftList",
    "ShapeAnnotation",
    "find_annotations",
    "is_annotation_mask",
    "write_drafts",
]
