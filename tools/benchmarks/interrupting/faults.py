"""Run a command in a fork of this process, and kill it or fill its disk. Linux only."""

import builtins
import io
import itertools
import os
import resource
import signal
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmseg_vbll.cli import main

#: Called in the fork, before the command.
Fault = Callable[[], object]
_MARK = "[file operation]"


@dataclass(frozen=True)
class Outcome:
    status: int
    printed: str
    seconds: float

    def count(self, kind: str) -> int:
        """How many operations of this kind `count_operations` saw."""
        return self.printed.count(f"{_MARK} {kind}\n")


def run(arguments: Sequence[object], fault: Fault | None = None) -> Outcome:
    """The output goes through a pipe, which no fault of the disk reaches."""
    (reading, writing), start = os.pipe(), time.perf_counter()
    sys.stdout.flush()
    if not (child := os.fork()):
        status = 99
        try:
            for number in (1, 2):
                os.dup2(writing, number)
            sys.stdout = sys.stderr = os.fdopen(writing, "w", buffering=1)
            if fault:
                fault()
            status = main([str(argument) for argument in arguments])
        finally:
            os._exit(status)
    os.close(writing)
    with os.fdopen(reading, errors="replace") as pipe:
        printed = pipe.read()
    return Outcome(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), printed, time.perf_counter() - start)


def _is_here(path: object) -> bool:
    return isinstance(path, str | Path) and Path(path).absolute().is_relative_to(Path.cwd())


def _before_renames(act: Callable[[], object]) -> None:
    """Deleting a file counts as a rename."""

    def hook(event: str, arguments: tuple) -> None:
        if event in ("os.rename", "os.remove") and _is_here(arguments[0]) and os.path.exists(arguments[0]):
            act()

    sys.addaudithook(hook)


def _after_opening(act: Callable[[Any], object]) -> None:
    """Call `act` with each file that Python opens for writing."""
    real = io.open

    def opening(path: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        file = real(path, mode, *arguments, **options)
        if {*mode} & {*"wax"} and _is_here(path):
            act(file)
        return file

    builtins.open = io.open = opening  # type: ignore[assignment]


def count_operations() -> None:
    _before_renames(lambda: print(_MARK, "rename"))
    _after_opening(lambda file: print(_MARK, "write"))


def _die(*_: object) -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def kill_at_rename(index: int) -> None:
    def act() -> None:
        if next(renames) == index:
            _die()

    renames = itertools.count()
    _before_renames(act)


def kill_after(seconds: float) -> None:
    signal.signal(signal.SIGALRM, _die)
    signal.setitimer(signal.ITIMER_REAL, seconds)


def fill_disk_at_file(index: int) -> None:
    """From the opening of that file on, every open file is /dev/full, whose writes fail with ENOSPC."""
    files, full = [], os.open("/dev/full", os.O_WRONLY)

    def note(file: Any) -> None:
        files.append(file)
        for own in files if len(files) > index else ():
            if not own.closed:
                os.dup2(full, own.fileno())

    _after_opening(note)


def limit_file_size(size: int) -> None:
    """Writes stop in the middle of a file, those of compiled libraries too."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
