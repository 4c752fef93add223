"""Split a run among the processes of `torchrun`, which write to one shared folder."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
from mmengine import dist

from mmseg_vbll.errors import VBLLError
from mmseg_vbll.log import logger

T = TypeVar("T")

# A process that is done waits for the others, and one scene may take hours. One that dies is noticed at once.
_PATIENCE = timedelta(days=30)


@dataclass(frozen=True)
class Processes:
    """The processes of a run; by default this one alone. All call `gather` and `from_main` in the same order."""

    rank: int = 0
    count: int = 1
    group: Any = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share_of(self, work: Sequence[T]) -> Sequence[T]:
        return work[self.rank :: self.count]

    def gather(self, value: T) -> list[T]:
        """Every process's value, once all have got here."""
        try:
            return dist.all_gather_object(value, self.group) if self.count > 1 else [value]
        except RuntimeError as error:  # how gloo reports a closed connection
            raise VBLLError("Another process of this run has stopped. Its own message says why.") from error

    def from_main(self, value: T) -> T:
        return self.gather(value if self.is_main else None)[0]  # type: ignore[return-value]


def is_one_of_several() -> bool:
    """Whether `torchrun` has started this process and others."""
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["WORLD_SIZE"]) > 1


def use_own_gpu() -> None:
    """Deal a machine's GPUs, if it has any, to its processes."""
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


@contextmanager
def join_processes(out_dir: Path) -> Iterator[Processes]:
    """They exchange no tensors, so gloo serves on GPUs too. mmengine's `init_dist` would need a GPU."""
    with ExitStack() as on_exit:
        if not dist.is_distributed():
            torch.distributed.init_process_group("gloo")
            on_exit.callback(torch.distributed.destroy_process_group)
        group = torch.distributed.new_group(backend="gloo", timeout=_PATIENCE)
        on_exit.callback(torch.distributed.destroy_process_group, group)
        processes = Processes(dist.get_rank(), dist.get_world_size(), group)
        if len({*processes.gather(os.path.abspath(out_dir))}) > 1:
            logger.warning(f"The processes have different output folders, so {out_dir} is not split.")
            processes = Processes()
        yield processes
