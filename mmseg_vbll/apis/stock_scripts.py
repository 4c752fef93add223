"""Run the train and test scripts that ship inside mmseg."""

import gc
import itertools
import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

import mmseg
import torch
from mmengine.device import get_device

from mmseg_vbll.compat.runner import start_cpu_processes
from mmseg_vbll.errors import ConfigError, VBLLError
from mmseg_vbll.loading.reading import read_checkpoint, read_config


def _explain(script: str, arguments: Sequence[str]) -> None:
    """Raise a clear error, if the cause of a failure is one that a user often meets."""
    files = list(itertools.takewhile(lambda argument: not argument.startswith("-"), arguments))
    if files:
        read_config(files[0])
    if script == "test.py" and len(files) > 1 and "://" not in files[1]:
        read_checkpoint(files[1])
    if "--amp" in arguments and get_device() == "cpu":
        raise ConfigError("mmengine's --amp needs a GPU. Leave it out.")


def _run(script: str, arguments: Sequence[str]) -> None:
    path = Path(mmseg.__file__).parent / ".mim" / "tools" / script
    arguments = list(arguments)
    cpu_options = start_cpu_processes()
    if cpu_options:
        # argparse keeps only the last --cfg-options, so ours join the user's.
        flags = [index for index, argument in enumerate(arguments) if argument == "--cfg-options"]
        if flags:
            arguments[flags[-1] + 1 : flags[-1] + 1] = cpu_options
        else:
            arguments += ["--cfg-options", *cpu_options]
    # Checkpoints from a URL go through torch.hub, which would otherwise unpickle anything.
    os.environ.setdefault("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    own_arguments, sys.argv = sys.argv, [str(path), *arguments]
    try:
        runpy.run_path(str(path), run_name="__main__")
    except Exception as error:
        if not isinstance(error, VBLLError):
            _explain(script, arguments)
        raise
    finally:
        sys.argv = own_arguments
        if cpu_options:
            # The Runner's cycles hold the group, whose threads abort the process if they are still there at exit.
            gc.collect()
            torch.distributed.destroy_process_group()


def train(arguments: Sequence[str]) -> None:
    """Run mmseg's `tools/train.py` with these command-line arguments."""
    _run("train.py", arguments)


def test(arguments: Sequence[str]) -> None:
    """Run mmseg's `tools/test.py` with these command-line arguments."""
    _run("test.py", arguments)
