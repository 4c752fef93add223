"""Gaps in mmengine's Runner."""

import inspect
import os
from typing import Any

import torch
from mmengine.model import MMDistributedDataParallel, revert_sync_batchnorm
from mmengine.registry import MODEL_WRAPPERS
from mmengine.runner import Runner


def calling_runner() -> Runner | None:
    """The Runner on whose behalf the caller runs, if any.

    mmengine gives a model no handle on its Runner, and so none on the training set or the optimiser.
    The call stack has one, and reading it leaves mmengine's classes as they are.
    """
    frame = inspect.currentframe()
    while frame is not None:
        owner = frame.f_locals.get("self")
        if isinstance(owner, Runner):
            return owner
        frame = frame.f_back
    return None


def give_parameters_own_groups(runner: Runner | None) -> None:
    """Without a `paramwise_cfg`, mmengine makes one group, and no parameter can be spared its weight decay."""
    settings = getattr(runner, "optim_wrapper", None)
    if isinstance(settings, dict) and "optimizer" in settings and not settings.get("paramwise_cfg"):
        settings["paramwise_cfg"] = dict(custom_keys={})


@MODEL_WRAPPERS.register_module()
class CPUDistributedDataParallel(MMDistributedDataParallel):
    """mmengine's wrapper without the device ids and SyncBN, which both need a GPU."""

    def __init__(self, module: torch.nn.Module, device_ids: Any = None) -> None:
        runner = calling_runner()
        super().__init__(
            module=revert_sync_batchnorm(module),
            broadcast_buffers=False,
            find_unused_parameters=runner is not None and runner.cfg.get("find_unused_parameters", False),
        )


def start_cpu_processes() -> list[str]:
    """Under torchrun without a GPU, start gloo, since mmengine would call `torch.cuda.set_device`.

    Returns the `--cfg-options` that such a run needs, or none for any other run.
    """
    if "TORCHELASTIC_RUN_ID" not in os.environ or torch.cuda.is_available():
        return []
    torch.distributed.init_process_group("gloo")
    return [f"model_wrapper_cfg.type={CPUDistributedDataParallel.__name__}"]
