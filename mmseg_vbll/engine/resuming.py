"""Apply a changed learning rate or schedule to the checkpoint that `--resume` loads."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.runner import Runner

# The entries of a scheduler's state that change as it runs, beside those that start with an underscore.
_PROGRESS = {"last_step", "best", "num_bad_epochs", "cooldown_counter"}


def _base_rates(optimizer_state: Mapping[str, Any]) -> list[float]:
    return [group.get("initial_lr", group["lr"]) for group in optimizer_state.get("param_groups", ())]


def _settings(states: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    return [{key: state[key] for key in state.keys() - _PROGRESS if key[0] != "_"} for state in states]


def apply_changed_schedule(runner: Runner, checkpoint: dict) -> None:
    """Put the config's learning rates and schedule into a checkpoint that is being resumed, if they differ.

    mmengine restores the saved ones, so a new rate would be ignored, and a lengthened run would train at 0.
    """
    schedulers, saved = runner.param_schedulers or [], checkpoint.get("param_schedulers")
    if isinstance(runner.optim_wrapper, dict) or not isinstance(schedulers, list):
        return
    rates = zip(
        _base_rates(checkpoint.get("optimizer", {})), _base_rates(runner.optim_wrapper.state_dict()), strict=False
    )
    if changed := [(then, now) for then, now in rates if then != now]:
        runner.logger.info(
            f"The checkpoint's base learning rate is {changed[0][0]:g}, and the config's is {changed[0][1]:g}. "
            "The run continues with the config's. To keep the old rate, restore it in optim_wrapper."
        )
    elif saved is not None and _settings(saved) != _settings([own.state_dict() for own in schedulers]):
        runner.logger.info("The schedule has changed. The run continues from the same step of the new one.")
    else:
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `scheduler.step")
        for step in range(checkpoint["meta"]["iter"]):
            for scheduler in schedulers:
                if not scheduler.by_epoch or step < checkpoint["meta"]["epoch"]:
                    scheduler.step()
    if schedulers:
        checkpoint["param_schedulers"] = [scheduler.state_dict() for scheduler in schedulers]
    if "optimizer" in checkpoint:
        fresh = runner.optim_wrapper.state_dict()
        checkpoint["optimizer"] |= {
            key: fresh[key] for key in fresh.keys() & {"param_groups", "base_param_settings"}
        }


def warn_if_finished(runner: Runner) -> None:
    """Say how to train further, if a resumed run has no steps left."""
    by_epoch = not hasattr(runner.train_loop, "dataloader_iterator")
    done, total = (runner.epoch, runner.max_epochs) if by_epoch else (runner.iter, runner.max_iters)
    if done >= total:
        setting = "max_epochs" if by_epoch else "max_iters"
        runner.logger.warning(
            f"Nothing is trained: the checkpoint has reached {done} of train_cfg.{setting}={total}. To continue, "
            "raise that and the scheduler's `end` (`steps` in a config from `init`). To start a new run from "
            "these weights, as after adding images, replace --resume with "
            f"--work-dir NEW_DIR --cfg-options load_from={runner._load_from}"
        )
