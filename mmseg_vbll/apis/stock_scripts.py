"""Run the train and test scripts that ship inside mmseg."""

import importlib.util
import itertools
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mmseg
from mmengine import Config
from mmengine.device import get_device
from mmengine.runner import Runner
from mmseg.registry import RUNNERS

from mmseg_vbll.compat.config_files import accepting_byte_order_marks
from mmseg_vbll.compat.cpu_distributed import CPUDistributedDataParallel, cpu_process_group
from mmseg_vbll.compat.process_state import restore_process_state
from mmseg_vbll.engine import add_training_hooks
from mmseg_vbll.engine.loops import lock_work_dir
from mmseg_vbll.errors import ConfigError, VBLLError
from mmseg_vbll.loading.reading import read_checkpoint, read_config


def _explain(script: str, arguments: Sequence[str]) -> None:
    """After a failure, raise a clearer error if the config, the checkpoint or --amp is the cause."""
    files = list(itertools.takewhile(lambda argument: not argument.startswith("-"), arguments))
    if files:
        read_config(files[0])
    if script == "test.py" and len(files) > 1 and "://" not in files[1]:
        read_checkpoint(files[1])
    if "--amp" in arguments and get_device() == "cpu":
        raise ConfigError("mmengine's --amp needs a GPU. Leave it out.")


@dataclass(frozen=True)
class _RunnerBuilder:
    """Builds the Runner for a stock script, from the config with all of the script's flags applied."""

    training: bool
    cpu_processes: bool

    def from_cfg(self, cfg: Config) -> Runner:
        changes = add_training_hooks(cfg)
        if self.cpu_processes:
            unused = cfg.get("find_unused_parameters", False)
            cfg.model_wrapper_cfg = dict(type=CPUDistributedDataParallel.__name__, find_unused_parameters=unused)
        if self.training:
            # The loop holds the lock, but a new Runner would already overwrite the other run's saved config.
            with lock_work_dir(cfg.work_dir):
                pass
        runner = RUNNERS.build(cfg) if self.training and "runner_type" in cfg else Runner.from_cfg(cfg)
        if changes:
            runner.logger.info(f"mmseg-vbll added to the config: {', '.join(changes)}")
        return runner

    build = from_cfg


def _run(script: str, arguments: Sequence[str]) -> None:
    path = Path(mmseg.__file__).parent / ".mim" / "tools" / script
    spec: Any = importlib.util.spec_from_file_location(f"mmseg_{path.stem}", path)
    module: Any = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    with restore_process_state(), accepting_byte_order_marks(), cpu_process_group() as cpu_processes:
        # This copy of the script is private to the call.
        module.Runner = module.RUNNERS = _RunnerBuilder(script == "train.py", cpu_processes)
        sys.argv = [str(path), *arguments]
        # Checkpoints from a URL go through torch.hub, which would otherwise unpickle anything.
        os.environ.setdefault("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
        try:
            module.main()
        except Exception as error:
            if not isinstance(error, VBLLError):
                _explain(script, arguments)
            raise


def train(arguments: Sequence[str]) -> None:
    """Run mmseg's `tools/train.py` with these command-line arguments."""
    _run("train.py", arguments)


def test(arguments: Sequence[str]) -> None:
    """Run mmseg's `tools/test.py` with these command-line arguments."""
    _run("test.py", arguments)
