"""Moved to validation.py."""

from mmseg_vbll.datasets.validation import stock_encoding  # noqa: F401
