"""Old names, until their callers have switched."""

from mmseg_vbll.datasets.mask_naming import MaskNaming  # noqa: F401
