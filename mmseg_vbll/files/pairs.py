"""Old names, until their callers have switched."""

from mmseg_vbll.labels.reader import only_mask, read_mask_of  # noqa: F401
