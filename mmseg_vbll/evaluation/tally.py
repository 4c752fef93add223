"""Moved to state.py."""

from mmseg_vbll.evaluation.state import CALIBRATION_BINS, MetricState  # noqa: F401
from mmseg_vbll.evaluation.state import sum_states as merged  # noqa: F401
