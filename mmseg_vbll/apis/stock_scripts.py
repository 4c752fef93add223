"""Run the train and test scripts that ship inside mmseg, on a config that has our hooks."""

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
from torch import nn

from mmseg_vbll.compat.configs import accepting_byte_order_marks, parse_config_text
from mmseg_vbll.compat.runner import cpu_process_group, distribute_on_cpu, restore_process_state
from mmseg_vbll.engine import add_training_hooks
from mmseg_vbll.engine.work_folder import claim_work_dir
from mmseg_vbll.errors import ConfigError, VBLLError
from mmseg_vbll.inference.loading import read_checkpoint, read_config
from mmseg_vbll.inference.model_folder import CHECKPOINT, written_by
from mmseg_vbll.io.atomic import FULL_DISK, finish_replacing, write_text


def _model_folder_work_dir(cfg: Config) -> Path:
    """Add a model folder's path to mmseg's default work folder, which is work_dirs/config for every config.py."""
    default, folder, here = Path(cfg.work_dir), Path(cfg.filename).parent.resolve(), Path.cwd()
    relative = folder.relative_to(here if folder.is_relative_to(here) else folder.anchor)
    work_dir = default.parent / relative / default.name
    # A run that was started in mmseg's default folder is resumed there.
    if (
        cfg.get("resume")
        and (default / "last_checkpoint").exists()
        and not (work_dir / "last_checkpoint").exists()
    ):
        latest = max(default.glob("*.pth"), key=os.path.getmtime, default=None)
        saved_cfg = parse_config_text(latest and read_checkpoint(latest)["meta"].get("cfg"))
        if saved_cfg and saved_cfg.get("load_from") == cfg.get("load_from"):
            return default
    return work_dir


def _follow_moved_folder(cfg: Config) -> None:
    """A model folder's config names its checkpoint by an absolute path. Correct that if the folder has moved."""
    config, start = Path(cfg.filename), Path(cfg.get("load_from") or "")
    is_missing = start.name == CHECKPOINT and start.is_absolute() and not start.exists()
    # A path that was given on the command line stays.
    if is_missing and str(start) == Config.fromfile(config).get("load_from"):
        cfg.load_from = str(config.with_name(CHECKPOINT))


@dataclass
class _RunnerBuilder:
    """Stands in for `Runner` and `RUNNERS` in a stock script, so it gets the config with all flags applied.

    Attributes:
        training: whether the script is train.py.
        cpu_processes: whether several processes run without a GPU.
        work_dir_is_given: whether the command line names the work folder.
        held: keeps the work folder locked until the script ends.
        work_dir: the run's work folder, once it is known.
    """

    training: bool
    cpu_processes: bool
    work_dir_is_given: bool
    held: ExitStack
    work_dir: str | None = None

    def from_cfg(self, cfg: Config) -> Runner:
        changes = add_training_hooks(cfg)
        # Configs that were saved by a run on several CPUs may name a wrapper that no registry has.
        if (cfg.get("model_wrapper_cfg") or {}).get("type") == "CPUDistributedDataParallel":
            cfg.model_wrapper_cfg = None
        if written_by(config := Path(cfg.filename)):
            if not self.work_dir_is_given and cfg.work_dir == os.path.join("./work_dirs", config.stem):
                cfg.work_dir = str(_model_folder_work_dir(cfg))
            _follow_moved_folder(cfg)
        self.work_dir = cfg.work_dir
        runner = self._runner_class(cfg).from_cfg(cfg)
        if changes:
            runner.logger.info(f"mmseg-vbll added to the config: {', '.join(changes)}")
        return runner

    build = from_cfg

    def _runner_class(self, cfg: Config) -> type[Runner]:
        base: Any = cfg.get("runner_type", Runner) if self.training else Runner
        base = RUNNERS.get(base) if isinstance(base, str) else base
        builder = self

        class ScriptRunner(base):
            def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
                if builder.cpu_processes and self.distributed:
                    return distribute_on_cpu(model, cfg.get("find_unused_parameters", False))
                return super().wrap_model(model_wrapper_cfg, model)

            # This is the last step of a Runner's constructor, when its processes have joined.
            def dump_config(self) -> None:
                builder.claim_and_save_config(self)

        return ScriptRunner

    def claim_and_save_config(self, runner: Runner) -> None:
        """Claim the work folder, then save the config there. A test replaces none, nor training a source file."""
        if self.training:
            self.held.enter_context(claim_work_dir(runner))
        saved = Path(runner.work_dir, Path(runner.cfg.filename).name)
        stays = saved.exists() and (not self.training or saved.samefile(runner.cfg.filename) or written_by(saved))
        if is_main_process() and not stays:
            write_text(saved, runner.cfg.dump())


def _import_script(name: str) -> Any:
    """Return a new copy of the module, so that changing it affects no other call."""
    path = Path(mmseg.__file__).parent / ".mim" / "tools" / name
    spec: Any = importlib.util.spec_from_file_location(f"mmseg_{path.stem}", path)
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    return script


def _explain_failure(arguments: Sequence[str], training: bool) -> None:
    """Raise a clearer error than the script's if the config, the checkpoint or --amp is the cause."""
    files = list(itertools.takewhile(lambda argument: not argument.startswith("-"), arguments))
    if files:
        read_config(files[0])
    if not training and len(files) > 1 and "://" not in files[1]:
        read_checkpoint(files[1])
    if "--amp" in arguments and get_device() == "cpu":
        raise ConfigError("mmengine's --amp needs a GPU. Leave it out.")


def _run_script(arguments: Sequence[str], training: bool) -> None:
    script = _import_script("train.py" if training else "test.py")
    for argument in arguments:
        if argument.endswith((".py", ".pth")):
            finish_replacing(Path(argument.rpartition("=")[2]).parent)
    work_dir_is_given = any(argument.startswith(("--work", "work_dir=")) for argument in arguments)
    with restore_process_state(), accepting_byte_order_marks(), cpu_process_group() as on_cpu, ExitStack() as held:
        builder = script.Runner = script.RUNNERS = _RunnerBuilder(training, on_cpu, work_dir_is_given, held)
        sys.argv = [script.__file__, *arguments]
        # Checkpoints from a URL go through torch.hub, which would otherwise unpickle anything.
        os.environ.setdefault("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
        try:
            script.main()
        except Exception as error:
            if isinstance(error, OSError) and error.errno in FULL_DISK and builder.work_dir:
                error.filename = error.filename or builder.work_dir
            elif not isinstance(error, VBLLError):
                _explain_failure(arguments, training)
            raise


def train(arguments: Sequence[str]) -> None:
    """Run mmseg's `tools/train.py` with these command-line arguments."""
    _run_script(arguments, training=True)


def test(arguments: Sequence[str]) -> None:
    """Run mmseg's `tools/test.py` with these command-line arguments."""
    _run_script(arguments, training=False)
