"""Moved."""

from mmseg_vbll.models.backbones.frozen import *  # noqa: F403
