"""These are in `mmseg_vbll.runs.block`."""

from mmseg_vbll.runs.block import mark_no_data, no_data_label

__all__ = ["mark_no_data", "no_data_label"]
