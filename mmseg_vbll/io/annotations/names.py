"""Moved."""
# ruff: noqa

from mmseg_vbll.io.annotations.class_names import BACKGROUND, IGNORED, is_background, match_names, name_key
