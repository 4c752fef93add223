"""Run several processes without a GPU, where mmengine would call `torch.cuda.set_device`."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.model import MMDistributedDataParallel, revert_sync_batchnorm
from mmengine.registry import MODEL_WRAPPERS


@MODEL_WRAPPERS.register_module()
class CPUDistributedDataParallel(MMDistributedDataParallel):
    """mmengine's wrapper without the device ids and SyncBN, which both need a GPU."""

    def __init__(
        self, module: torch.nn.Module, device_ids: Any = None, find_unused_parameters: bool = False
    ) -> None:
        super().__init__(
            module=revert_sync_batchnorm(module),
            broadcast_buffers=False,
            find_unused_parameters=find_unused_parameters,
        )


@contextmanager
def cpu_process_group() -> Iterator[bool]:
    """Hold a gloo process group under torchrun without a GPU. Yields whether this is such a run."""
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
