"""Moved."""

from mmseg_vbll.datasets.demo_scenes import *  # noqa: F403
