"""Pictures and pages."""

from mmseg_vbll.visualization.panel import draw_panel

__all__ = ["draw_panel"]
