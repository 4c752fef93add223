"""Name our hooks and loop in a config that lacks them."""

from collections.abc import Mapping
from typing import Any

from mmengine import Config
from mmengine.hooks import CheckpointHook
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop
from mmseg.registry import HOOKS, LOOPS, MODELS

from mmseg_vbll.compat.configs import import_plugin, last_head_of, registered_class
from mmseg_vbll.engine.optimizer import use_parameter_groups
from mmseg_vbll.engine.vbll_hook import VBLLHook
from mmseg_vbll.models.heads.base import PosteriorHead

_SAFE_LOOPS = {IterBasedTrainLoop: "SafeIterBasedTrainLoop", EpochBasedTrainLoop: "SafeEpochBasedTrainLoop"}


def _loop_class(train_cfg: Mapping[str, Any]) -> type:
    if "type" in train_cfg:
        return registered_class(train_cfg, LOOPS)
    return EpochBasedTrainLoop if train_cfg.get("by_epoch") else IterBasedTrainLoop


def add_training_hooks(cfg: Config) -> list[str]:
    """Add VBLLHook, and replace the stock checkpoint hook and training loop with their Safe subclasses.

    Changes `cfg` in place, and returns each change as `key=value`. Custom subclasses are left as they are.
    """
    cfg.default_hooks = cfg.get("default_hooks") or {}
    # This is the hook that mmengine adds where a config names none.
    cfg.default_hooks.setdefault("checkpoint", dict(type="CheckpointHook", interval=1))
    hooks = {f"default_hooks.{key}": hook for key, hook in cfg.default_hooks.items()}
    hooks |= {f"custom_hooks.{index}": hook for index, hook in enumerate(cfg.get("custom_hooks") or ())}
    classes = {key: registered_class(hook, HOOKS) for key, hook in hooks.items() if isinstance(hook, dict)}

    changes = []
    if not any(issubclass(hook_class, VBLLHook) for hook_class in classes.values()):
        cfg.default_hooks["vbll"] = {**(cfg.default_hooks.get("vbll") or {}), "type": "VBLLHook"}
        changes.append("default_hooks.vbll.type=VBLLHook")
    for key, hook_class in classes.items():
        if hook_class is CheckpointHook:
            hooks[key]["type"] = "SafeCheckpointHook"
            changes.append(f"{key}.type=SafeCheckpointHook")
    if cfg.get("train_cfg") and (safe_loop := _SAFE_LOOPS.get(_loop_class(cfg.train_cfg))):
        cfg.train_cfg.pop("by_epoch", None)
        cfg.train_cfg["type"] = safe_loop
        changes.append(f"train_cfg.type={safe_loop}")
    is_bayesian = issubclass(registered_class(last_head_of(cfg), MODELS), PosteriorHead)
    if is_bayesian and use_parameter_groups(cfg.get("optim_wrapper")):
        changes.append("optim_wrapper.paramwise_cfg=dict(custom_keys={})")
    if changes:
        import_plugin(cfg)
    return changes
