"""Name our hooks and loop in a config that lacks them."""

from mmengine import Config

from mmseg_vbll.compat.configs import import_plugin, last_head_of, train_loop_name, type_name
from mmseg_vbll.compat.legacy_runner import STOCK_LOOPS, use_parameter_groups


def add_training_hooks(cfg: Config) -> list[str]:
    """Add VBLLHook, and replace the stock checkpoint hook and training loop with their Safe subclasses.

    Changes `cfg` in place, and returns each change as `key=value`. Custom subclasses are left as they are.
    """
    cfg.default_hooks = cfg.get("default_hooks") or {}
    # This is the hook that mmengine adds where a config names none.
    cfg.default_hooks.setdefault("checkpoint", dict(type="CheckpointHook", interval=1))
    hooks = {f"default_hooks.{key}": hook for key, hook in cfg.default_hooks.items()}
    hooks |= {f"custom_hooks.{index}": hook for index, hook in enumerate(cfg.get("custom_hooks") or ())}
    names = {key: type_name(hook) for key, hook in hooks.items() if isinstance(hook, dict)}

    changes = []
    if "VBLLHook" not in names.values():
        cfg.default_hooks["vbll"] = {**(cfg.default_hooks.get("vbll") or {}), "type": "VBLLHook"}
        changes.append("default_hooks.vbll.type=VBLLHook")
    for key in (key for key, name in names.items() if name == "CheckpointHook"):
        hooks[key]["type"] = "SafeCheckpointHook"
        changes.append(f"{key}.type=SafeCheckpointHook")
    if cfg.get("train_cfg") and (loop := train_loop_name(cfg.train_cfg)) in STOCK_LOOPS:
        cfg.train_cfg.pop("by_epoch", None)
        cfg.train_cfg["type"] = f"Safe{loop}"
        changes.append(f"train_cfg.type=Safe{loop}")
    if "VBLL" in type_name(last_head_of(cfg)) and use_parameter_groups(cfg.get("optim_wrapper")):
        changes.append("optim_wrapper.paramwise_cfg=dict(custom_keys={})")
    if changes:
        import_plugin(cfg)
    return changes
