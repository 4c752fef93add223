"""Add our hooks and loop to a Runner whose config does not name them, as configs of the first release do not.

Only mmseg's own scripts and a bare Runner get here with such a config: our commands complete it beforehand.
mmengine gives a model or a dataset no reference to its Runner, so this file alone searches the call stack.
"""

import inspect
from collections.abc import Mapping
from typing import Any

from mmengine.hooks import CheckpointHook, Hook
from mmengine.registry import HOOKS, LOOPS
from mmengine.runner import Runner
from torch import nn

from mmseg_vbll.compat.configs import train_loop_name, type_name
from mmseg_vbll.errors import ConfigError

#: Each has a registered subclass, whose name starts with "Safe".
STOCK_LOOPS = ("IterBasedTrainLoop", "EpochBasedTrainLoop")
STOCK_TTA_ERROR = (
    "SegTTAModel merges only labels, and would leave the maps of one view. "
    "Set tta_model=dict(type='UncertaintyTTAModel')."
)


def _calling_runner() -> Runner | None:
    frame = inspect.currentframe()
    while frame is not None:
        owner = frame.f_locals.get("self")
        if isinstance(owner, Runner):
            return owner
        frame = frame.f_back
    return None


def use_parameter_groups(optim_wrapper: object) -> bool:
    """Add an empty `paramwise_cfg` to an optimiser's settings, and return whether they lacked one.

    Without it mmengine makes a single group, in which the posterior cannot be exempted from weight decay.
    """
    if isinstance(optim_wrapper, dict) and "optimizer" in optim_wrapper and not optim_wrapper.get("paramwise_cfg"):
        optim_wrapper["paramwise_cfg"] = dict(custom_keys={})
        return True
    return False


def _has_hook(runner: Runner, kind: type) -> bool:
    return any(isinstance(hook, kind) for hook in runner.hooks)


def _copy_as(kind: type, stock: object) -> Any:
    """Return an instance of `kind` with the state of `stock`. Building a loop again would reload its data."""
    copy: Any = object.__new__(kind)
    vars(copy).update(vars(stock))
    return copy


class _ReplaceStockLoop(Hook):
    """A dataset is built inside its loop's constructor, so the loop can only be replaced later."""

    def before_run(self, runner: Runner) -> None:
        if (name := type(runner._train_loop).__name__) in STOCK_LOOPS:
            runner._train_loop = _copy_as(LOOPS.get(f"Safe{name}"), runner._train_loop)


def _add_missing(runner: Runner) -> list[Hook]:
    """Do to a Runner what `add_training_hooks` does to a config. Returns the hooks that it registers."""
    # From the registry, because engine/ imports the models, which import this file.
    vbll_hook, safe_hook = HOOKS.get("VBLLHook"), HOOKS.get("SafeCheckpointHook")
    added = [] if _has_hook(runner, vbll_hook) else [vbll_hook()]
    names = ["VBLLHook"] * len(added)
    for index, hook in enumerate(runner.hooks):
        if isinstance(hook, CheckpointHook) and not isinstance(hook, safe_hook):
            custom = type(hook) is not CheckpointHook
            kind = type(f"Safe{type(hook).__name__}", (safe_hook, type(hook)), {}) if custom else safe_hook
            runner.hooks[index] = _copy_as(kind, hook)
            names.append(kind.__name__)
    loop = runner._train_loop
    loop_name = train_loop_name(loop) if isinstance(loop, Mapping) else type(loop).__name__
    if loop_name in STOCK_LOOPS and not _has_hook(runner, _ReplaceStockLoop):
        added.append(_ReplaceStockLoop())
        names.append(f"Safe{loop_name}")
    for hook in added:
        runner.register_hook(hook)
    if names:
        runner.logger.info(f"mmseg-vbll added what the config does not name: {', '.join(names)}")
    return added


def on_dataset_built() -> None:
    """Called by our datasets. The Runner builds them before it calls its hooks' `before_run`."""
    if (runner := _calling_runner()) is not None and hasattr(runner, "_hooks"):
        _add_missing(runner)


def on_head_built() -> None:
    """Called by our heads. The Runner builds them before its optimiser and its hooks."""
    if (runner := _calling_runner()) is None:
        return
    use_parameter_groups(getattr(runner, "optim_wrapper", None))
    if isinstance(model := runner.cfg.get("model"), Mapping) and type_name(model) == "SegTTAModel":
        raise ConfigError(STOCK_TTA_ERROR)


def on_head_initialised(head: nn.Module) -> None:
    """Called from a head's `init_weights`: after `before_run`, and before a checkpoint is loaded."""
    runner = _calling_runner()
    # A hook may build other models, such as a teacher, while the Runner is on the stack.
    if runner is not None and hasattr(runner, "_hooks") and head in runner.model.modules():
        for hook in _add_missing(runner):
            hook.before_run(runner)


def on_first_training_step() -> None:
    """Refuse to train in a Runner that none of the calls above could reach."""
    if (runner := _calling_runner()) is not None and not _has_hook(runner, HOOKS.get("VBLLHook")):
        raise ConfigError(
            "init_weights() was called before Runner.train(), so |D|, weight decay and clipping are not set up. "
            "Leave that call to the Runner, or set default_hooks.vbll=dict(type='VBLLHook')."
        )
