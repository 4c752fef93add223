"""Workarounds for mmengine's Runner: the state that it leaves in a process, and several processes on a CPU."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from mmengine.logging import MessageHub, MMLogger
from mmengine.model import MMDistributedDataParallel, is_model_wrapper, revert_sync_batchnorm
from mmengine.runner import Runner
from mmengine.visualization import Visualizer
from torch import nn


def unwrapped_model(runner: Runner) -> nn.Module:
    """Return the Runner's model without its distributed wrapper."""
    return runner.model.module if is_model_wrapper(runner.model) else runner.model


def _with_subclasses(base: Any) -> list[Any]:
    return [base, *(each for subclass in base.__subclasses__() for each in _with_subclasses(subclass))]


def _managed_classes() -> set[Any]:
    """Return the classes of which a Runner makes a named instance. Each has its own table of them."""
    return {MMLogger, MessageHub, *_with_subclasses(Visualizer)}


@contextmanager
def restore_process_state() -> Iterator[None]:
    """Restore the environment variables and `sys.argv`, and forget the block's loggers, hubs and visualisers.

    mmengine keeps those by name, and takes the newest for the current one. So a run's log file would get all later
    messages, and its visualiser would write a later run's results into the first one's folder.
    """
    environment, argv = dict(os.environ), sys.argv
    earlier = {kind: set(kind._instance_dict) for kind in _managed_classes()}
    try:
        yield
    finally:
        sys.argv = argv
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        for kind in _managed_classes():
            for name in kind._instance_dict.keys() - earlier.get(kind, set()):
                instance = kind._instance_dict.pop(name)
                for handler in instance.handlers if isinstance(instance, MMLogger) else ():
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
