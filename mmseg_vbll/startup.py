"""What importing the package does: register with mmseg at once or, for the command line, only when needed."""

import functools
import gc
import importlib.util
import os
import sys
from pathlib import Path


def _is_command() -> bool:
    """Whether this process is `mmseg-vbll` or `python -m mmseg_vbll`."""
    # A spawned DataLoader worker copies its parent's `argv`, and has to register.
    if not sys.argv or any(word.startswith("from multiprocessing.") for word in sys.orig_argv):
        return False
    if sys.argv[0] == "-m":  # as it is while `python -m NAME` imports NAME
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m") == "mmseg_vbll"
    return Path(sys.argv[0]).name in ("mmseg-vbll", "mmseg-vbll.exe")


# Read now, since `python -m` and mmseg's scripts change `argv` later.
_IS_COMMAND = _is_command()


def _import_components() -> None:
    from mmseg_vbll.compat.host import import_host

    import_host()
    from mmseg_vbll import datasets, engine, evaluation, models  # noqa: F401


@functools.cache
def register() -> None:
    """Import mmseg, and register our models, datasets, metric, hooks and loops with it. This takes seconds."""
    if not _IS_COMMAND:
        return _import_components()
    # The garbage collector would search the libraries' objects in vain: during the import, later, and at exit.
    gc.disable()
    try:
        _import_components()
        gc.freeze()
    finally:
        gc.enable()


def start() -> None:
    """Prepare the command's process. In any other, register if mmseg is installed: the layers need torch alone."""
    if not _IS_COMMAND:
        if importlib.util.find_spec("mmseg"):
            register()
    elif not os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME"}:
        # OpenMP's threads spin while they wait, which on a busy machine makes training many times slower. With no
        # spinning at all, prediction on an idle one is slower. torch reads these when it is imported.
        os.environ.update(OMP_WAIT_POLICY="PASSIVE", GOMP_SPINCOUNT="10000")
