"""Moved."""

from mmseg_vbll.models.backbones.dinov2 import *  # noqa: F403
