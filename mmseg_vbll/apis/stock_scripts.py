"""Run the train and test scripts that ship inside mmseg."""

import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

import mmseg
import torch

from mmseg_vbll.compat.runner import start_cpu_processes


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
    finally:
        sys.argv = own_arguments
        if cpu_options:
            torch.distributed.destroy_process_group()


def train(arguments: Sequence[str]) -> None:
    """Run mmseg's `tools/train.py` with these command-line arguments."""
    _run("train.py", arguments)


def test(arguments: Sequence[str]) -> None:
    """Run mmseg's `tools/test.py` with these command-line arguments."""
    _run("test.py", arguments)
