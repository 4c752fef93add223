"""Run the train and test scripts that ship inside mmseg."""

import importlib.util
import itertools
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mmseg
from mmengine import Config
from mmengine.device import get_device
from mmengine.dist import is_main_process
from mmengine.runner import Runner
from mmseg.registry import RUNNERS

from mmseg_vbll.compat.config_files import accepting_byte_order_marks
from mmseg_vbll.compat.configs import parse_config_text
from mmseg_vbll.compat.cpu_distributed import CPUDistributedDataParallel, cpu_process_group
from mmseg_vbll.compat.process_state import restore_process_state
from mmseg_vbll.engine import add_training_hooks
from mmseg_vbll.engine.work_folder import claim_work_dir
from mmseg_vbll.errors import ConfigError, VBLLError
from mmseg_vbll.inference.model_folder import CHECKPOINT, written_by
from mmseg_vbll.inference.reading import read_checkpoint, read_config
from mmseg_vbll.io.atomic import FULL_DISK, finish_replacing, write_text


def _explain(script: str, arguments: Sequence[str]) -> None:
    """After a failure, raise a clearer error if the config, the checkpoint or --amp is the cause."""
    files = list(itertools.takewhile(lambda argument: not argument.startswith("-"), arguments))
    if files:
        read_config(files[0])
    if script == "test.py" and len(files) > 1 and "://" not in files[1]:
        read_checkpoint(files[1])
    if "--amp" in arguments and get_device() == "cpu":
        raise ConfigError("mmengine's --amp needs a GPU. Leave it out.")


def _own_work_dir(cfg: Config, shared: Path) -> Path:
    """mmseg names a work folder after the config, and every model folder's is config.py. So its path is added."""
    folder, here = Path(cfg.filename).parent.resolve(), Path.cwd()
    own = shared.parent / folder.relative_to(here if folder.is_relative_to(here) else folder.anchor) / shared.name
    # Version 0.1.0 trained them all in the shared folder, where such a run must still be resumed.
    if cfg.get("resume") and not (own / "last_checkpoint").exists() and (shared / "last_checkpoint").exists():
        latest = max(shared.glob("*.pth"), key=os.path.getmtime, default=None)
        saved = parse_config_text(latest and read_checkpoint(latest)["meta"].get("cfg"))
        return shared if saved and saved.get("load_from") == cfg.get("load_from") else own
    return own


@dataclass
class _RunnerBuilder:
    """Builds the Runner for a stock script, from the config with all of the script's flags applied."""

    training: bool
    cpu_processes: bool
    names_work_dir: bool
    held: ExitStack
    work_dir: str | None = None

    def _start(self, runner: Runner) -> None:
        """Claim the work folder, then save the config there. A model folder's stays, and in a test any does."""
        if self.training:
            self.held.enter_context(claim_work_dir(runner))
        saved = Path(runner.work_dir, Path(runner.cfg.filename).name)
        stays = saved.exists() and (not self.training or saved.samefile(runner.cfg.filename) or written_by(saved))
        if is_main_process() and not stays:
            write_text(saved, runner.cfg.dump())

    def from_cfg(self, cfg: Config) -> Runner:
        changes = add_training_hooks(cfg)
        if self.cpu_processes:
            unused = cfg.get("find_unused_parameters", False)
            cfg.model_wrapper_cfg = dict(type=CPUDistributedDataParallel.__name__, find_unused_parameters=unused)
        if written_by(config := Path(cfg.filename)):
            if not self.names_work_dir and cfg.work_dir == os.path.join("./work_dirs", config.stem):
                cfg.work_dir = str(_own_work_dir(cfg, Path(cfg.work_dir)))
            # The path is absolute, and the folder may have moved.
            if (start := Path(cfg.get("load_from") or "")).name == CHECKPOINT and not start.exists():
                moved = start.is_absolute() and str(start) == Config.fromfile(config).get("load_from")
                cfg.load_from = str(config.with_name(CHECKPOINT)) if moved else cfg.load_from
        self.work_dir = cfg.work_dir
        kind: Any = cfg.get("runner_type", Runner) if self.training else Runner
        kind = RUNNERS.get(kind) if isinstance(kind, str) else kind
        # `dump_config` is the last step of a Runner's constructor, when its processes have joined.
        kind = type(kind.__name__, (kind,), dict(dump_config=lambda own: self._start(own)))
        runner = kind.from_cfg(cfg)
        if changes:
            runner.logger.info(f"mmseg-vbll added to the config: {', '.join(changes)}")
        return runner

    build = from_cfg


def _run(script: str, arguments: Sequence[str]) -> None:
    path = Path(mmseg.__file__).parent / ".mim" / "tools" / script
    spec: Any = importlib.util.spec_from_file_location(f"mmseg_{path.stem}", path)
    module: Any = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    for argument in filter(lambda argument: argument.endswith((".py", ".pth")), arguments):
        finish_replacing(Path(argument.rpartition("=")[2]).parent)
    names_work_dir = any(argument.startswith(("--work", "work_dir=")) for argument in arguments)
    with restore_process_state(), accepting_byte_order_marks(), cpu_process_group() as on_cpu, ExitStack() as held:
        # This copy of the script is private to the call.
        builder = module.Runner = module.RUNNERS = _RunnerBuilder(
            script == "train.py", on_cpu, names_work_dir, held
        )
        sys.argv = [str(path), *arguments]
        # Checkpoints from a URL go through torch.hub, which would otherwise unpickle anything.
        os.environ.setdefault("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
        try:
            module.main()
        except Exception as error:
            if isinstance(error, OSError) and error.errno in FULL_DISK and builder.work_dir:
                error.filename = error.filename or builder.work_dir
            elif not isinstance(error, VBLLError):
                _explain(script, arguments)
            raise


def train(arguments: Sequence[str]) -> None:
    """Run mmseg's `tools/train.py` with these command-line arguments."""
    _run("train.py", arguments)


def test(arguments: Sequence[str]) -> None:
    """Run mmseg's `tools/test.py` with these command-line arguments."""
    _run("test.py", arguments)
