"""Moved."""
# ruff: noqa

from mmseg_vbll.errors import format_list, refuse
