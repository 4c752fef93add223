"""Moved."""
# ruff: noqa

from mmseg_vbll.io.annotations.class_names import first_bad_name, parse_entry, read_class_file
from mmseg_vbll.io.mask_values import parse_value
