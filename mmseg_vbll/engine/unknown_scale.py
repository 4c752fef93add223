"""Moved."""

from mmseg_vbll.engine.scorer_updates import *  # noqa: F403
