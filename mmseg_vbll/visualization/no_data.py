"""Until outputs/folder.py calls `for_display`."""

from mmseg_vbll.visualization.overlays import for_display as with_chequers

__all__ = ["with_chequers"]
