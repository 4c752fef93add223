"""The hooks and loops that mmengine's Runner calls, and the function that adds them to a config."""

from mmseg_vbll.engine.checkpoint_hook import SafeCheckpointHook
from mmseg_vbll.engine.config_setup import add_training_hooks
from mmseg_vbll.engine.loops import SafeEpochBasedTrainLoop, SafeIterBasedTrainLoop
from mmseg_vbll.engine.map_hook import UncertaintyMapHook
from mmseg_vbll.engine.vbll_hook import VBLLHook

__all__ = [
    "SafeCheckpointHook",
    "SafeEpochBasedTrainLoop",
    "SafeIterBasedTrainLoop",
    "UncertaintyMapHook",
    "VBLLHook",
    "add_training_hooks",
]
