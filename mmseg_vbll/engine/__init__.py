"""The hook, registered with mmseg, and the output folder that it shares with `predict`."""

from mmseg_vbll.engine.map_hook import UncertaintyMapHook

__all__ = ["UncertaintyMapHook"]
