"""Old names, until their callers have switched."""

from mmseg_vbll.labels import export_at, find_labels  # noqa: F401
