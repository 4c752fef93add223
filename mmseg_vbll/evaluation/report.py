"""Moved to scores.py."""

from mmseg_vbll.evaluation.scores import class_areas  # noqa: F401
