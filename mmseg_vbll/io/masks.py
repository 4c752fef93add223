"""Moved."""
# ruff: noqa

from mmseg_vbll.io.mask_values import REST, Value, as_value, colour_of, spelled, count_values
from mmseg_vbll.labels.checks import is_sparse
from mmseg_vbll.labels.mask_file import ORIENTATIONS
