"""What importing the package does: register with mmseg at once or, for the command line, only when needed."""

import functools
import importlib.util
import os
import sys
from pathlib import Path


@functools.cache
def register() -> None:
    """Import mmseg, and register our models, datasets, metric, hooks and loops with it. This takes seconds."""
    from mmseg_vbll.compat.host import import_host

    import_host()
    from mmseg_vbll import datasets, engine, evaluation, models  # noqa: F401


def _is_command() -> bool:
    """Whether this process is `mmseg-vbll` or `python -m mmseg_vbll`."""
    # A spawned worker, which must register, copies its parent's `argv` but has its own `orig_argv`.
    program = "".join(sys.argv[:1])
    if program == "-m":  # as it is while `python -m NAME` imports NAME
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m") == "mmseg_vbll"
    return Path(program).stem == "mmseg-vbll" and program in sys.orig_argv


def start() -> None:
    if not _is_command():
        # The layers and the maths need torch alone.
        if importlib.util.find_spec("mmseg"):
            register()
    elif not os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME"}:
        # OpenMP's threads spin while they wait, which on a busy machine makes training many times slower. With no
        # spinning at all, prediction on an idle one is slower. torch reads these when it is imported.
        os.environ.update(OMP_WAIT_POLICY="PASSIVE", GOMP_SPINCOUNT="10000")
