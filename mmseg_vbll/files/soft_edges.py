"""Old names, until their callers have switched."""

from mmseg_vbll.labels.soft_edges import with_edges  # noqa: F401
