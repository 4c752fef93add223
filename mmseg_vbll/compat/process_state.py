"""Workarounds for mmengine's Runner: the state that it leaves in a process, and several processes on a CPU."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from mmengine.logging import MMLogger
from mmengine.model import MMDistributedDataParallel, is_model_wrapper, revert_sync_batchnorm
from mmengine.runner import Runner
from torch import nn


def unwrapped_model(runner: Runner) -> nn.Module:
    """Return the Runner's model without its distributed wrapper."""
    return runner.model.module if is_model_wrapper(runner.model) else runner.model


@contextmanager
def restore_process_state() -> Iterator[None]:
    """Restore the environment variables, `sys.argv` and mmengine's current logger after the block."""
    environment, argv, loggers = dict(os.environ), sys.argv, set(MMLogger._instance_dict)
    try:
        yield
    finally:
        sys.argv = argv
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        # The newest logger is the current one, so the run's log file and level would apply to all later messages.
        for name in MMLogger._instance_dict.keys() - loggers:
            for handler in MMLogger._instance_dict.pop(name).handlers:
                with suppress(OSError):  # On a full disk, this would hide the run's own error.
                    handler.close()


@contextmanager
def cpu_process_group() -> Iterator[bool]:
    """Hold a gloo process group under torchrun without a GPU, where mmengine would call `torch.cuda.set_device`.

    Yields whether this is such a run.
    """
    if "TORCHELASTIC_RUN_ID" not in os.environ or torch.cuda.is_available():
        yield False
        return
    torch.distributed.init_process_group("gloo")
    try:
        yield True
    finally:
        # The Runner's reference cycles keep the group alive, and its threads would abort the process at exit.
        gc.collect()
        torch.distributed.destroy_process_group()


def distribute_on_cpu(model: nn.Module, find_unused_parameters: bool) -> MMDistributedDataParallel:
    """Wrap a model as the Runner would, but without the device ids and SyncBN, which both need a GPU."""
    return MMDistributedDataParallel(
        module=revert_sync_batchnorm(model), broadcast_buffers=False, find_unused_parameters=find_unused_parameters
    )
