"""Moved."""
# ruff: noqa

from mmseg_vbll.io.annotations.drafts import DraftList, DRAFTS_FILE as FILE_NAME
