"""Time in turns, and peak memory in a process of its own."""

import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

#: What is measured, our figure, the peer's name and its figure, and the unit.
Row = tuple[str, float, str, float | None, str]


def seconds(work: Callable[[], Any]) -> float:
    def now() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    start = now()
    work()
    return now() - start


def in_turns(works: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Each one's median seconds, after a round to warm up."""
    times = [{name: seconds(work) for name, work in works.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(one[name] for one in times[1:]) for name in works}


def gibibytes(on_gpu: bool = False) -> float:
    """The most that this process has held. Without `on_gpu`, that is its resident memory as Linux reports it."""
    if on_gpu:
        return torch.cuda.max_memory_allocated() / 2**30
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
