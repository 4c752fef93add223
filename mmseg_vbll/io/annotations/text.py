"""Moved."""

from mmseg_vbll.io.text_files import MEBIBYTE, parsing, read_text  # noqa: F401
