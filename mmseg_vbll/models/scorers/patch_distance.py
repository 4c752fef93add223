"""Moved."""

from mmseg_vbll.models.scorers import *  # noqa: F403
