"""Adjust a Runner's optimiser and schedulers: for a posterior, and for a resumed run whose config has changed."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmengine.runner import Runner

from mmseg_vbll.errors import ConfigError

_MAX_GRAD_NORM = 1.0
# The entries of a scheduler's state that change as it runs, beside those that start with an underscore.
_SCHEDULER_PROGRESS = {"last_step", "best", "num_bad_epochs", "cooldown_counter"}


def use_parameter_groups(optim_wrapper: object) -> bool:
    """Add an empty `paramwise_cfg` to an optimiser's settings, and return whether they lacked one.

    Without it mmengine makes a single group, in which the posterior cannot be exempted from weight decay.
    """
    if isinstance(optim_wrapper, dict) and "optimizer" in optim_wrapper and not optim_wrapper.get("paramwise_cfg"):
        optim_wrapper["paramwise_cfg"] = dict(custom_keys={})
        return True
    return False


def rebuild_with_parameter_groups(runner: Runner) -> None:
    """Build the optimiser and its schedulers again with groups, if the config has no `paramwise_cfg`."""
    if not use_parameter_groups(runner.cfg.get("optim_wrapper")):
        return
    wrapper = runner.build_optim_wrapper(copy.deepcopy(runner.cfg.optim_wrapper))
    if wrapper.optimizer.defaults != runner.optim_wrapper.optimizer.defaults:
        return  # The caller has given the Runner another optimiser than the config's.
    # These are the steps of `Runner.train`, in its order.
    runner.optim_wrapper, runner.param_schedulers = wrapper, copy.deepcopy(runner.cfg.get("param_scheduler"))
    runner.scale_lr(wrapper, runner.auto_scale_lr)
    if runner.param_schedulers is not None:
        runner.param_schedulers = runner.build_param_scheduler(runner.param_schedulers)
    runner.logger.info("optim_wrapper has no paramwise_cfg; using paramwise_cfg=dict(custom_keys={})")


def remove_weight_decay(optimizer: torch.optim.Optimizer, parameters: Sequence[torch.nn.Parameter]) -> None:
    """Set the weight decay of these parameters to 0. Raises ConfigError if they share a group with others."""
    exempt = set(parameters)
    for group in optimizer.param_groups:
        if not group.get("weight_decay") or exempt.isdisjoint(group["params"]):
            continue
        if not exempt.issuperset(group["params"]):
            raise ConfigError(
                "optim_wrapper would decay the posterior, which its prior already regularises, because all "
                "parameters share one group. Add paramwise_cfg=dict(custom_keys={}) to optim_wrapper."
            )
        group["weight_decay"] = 0.0


def clip_gradients_by_default(runner: Runner) -> None:
    """Clip the gradients' norm, unless the config has its own `clip_grad`."""
    wrapper = runner.optim_wrapper
    if not wrapper.clip_grad_kwargs:
        runner.logger.info(f"optim_wrapper has no clip_grad; clipping to norm {_MAX_GRAD_NORM}")
        wrapper.clip_func, wrapper.grad_name = torch.nn.utils.clip_grad_norm_, "grad_norm"
        wrapper.clip_grad_kwargs = dict(max_norm=_MAX_GRAD_NORM)


def move_step_counts_to_cpu(checkpoint: Mapping[str, Any]) -> None:
    """mmengine resumes onto the GPU, and Adam would then wait twice for each parameter's count in every step."""
    for state in checkpoint.get("optimizer", {}).get("state", {}).values():
        if isinstance(state.get("step"), torch.Tensor):
            state["step"] = state["step"].cpu()


def _base_rates(optimizer_state: Mapping[str, Any]) -> list[float]:
    return [group.get("initial_lr", group["lr"]) for group in optimizer_state.get("param_groups", ())]


def _scheduler_settings(states: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    return [{key: state[key] for key in state.keys() - _SCHEDULER_PROGRESS if key[0] != "_"} for state in states]


def _describe_schedule_change(runner: Runner, checkpoint: dict, schedulers: list) -> str | None:
    saved_rates = _base_rates(checkpoint.get("optimizer", {}))
    for saved, current in zip(saved_rates, _base_rates(runner.optim_wrapper.state_dict()), strict=False):
        if saved != current:
            return (
                f"The checkpoint's base learning rate is {saved:g}, and the config's is {current:g}. "
                "The run continues with the config's. To keep the old rate, restore it in optim_wrapper."
            )
    saved_states, states = checkpoint.get("param_schedulers"), [each.state_dict() for each in schedulers]
    if saved_states is not None and _scheduler_settings(saved_states) != _scheduler_settings(states):
        return "The schedule has changed. The run continues from the same step of the new one."
    return None


def apply_changed_schedule(runner: Runner, checkpoint: dict) -> None:
    """Put the config's learning rates and schedule into a checkpoint that is being resumed, if they differ.

    mmengine restores the saved ones, so a new rate would be ignored, and a lengthened run would train at 0.
    """
    schedulers = runner.param_schedulers or []
    if isinstance(runner.optim_wrapper, dict) or not isinstance(schedulers, list):
        return
    if not (change := _describe_schedule_change(runner, checkpoint, schedulers)):
        return
    runner.logger.info(change)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `scheduler.step")
        for step in range(checkpoint["meta"]["iter"]):
            for scheduler in schedulers:
                if not scheduler.by_epoch or step < checkpoint["meta"]["epoch"]:
                    scheduler.step()
    if schedulers:
        checkpoint["param_schedulers"] = [scheduler.state_dict() for scheduler in schedulers]
    if "optimizer" in checkpoint:
        state = runner.optim_wrapper.state_dict()
        for key in state.keys() & {"param_groups", "base_param_settings"}:
            checkpoint["optimizer"][key] = state[key]
