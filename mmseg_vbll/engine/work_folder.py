"""Keep a work folder for one training run: lock it, and never replace or continue another run's checkpoints."""

import filecmp
import hashlib
import itertools
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from mmengine.dist import broadcast_object_list, is_main_process
from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner

from mmseg_vbll.compat.configs import parse_config_text
from mmseg_vbll.compat.runner import unwrapped_model
from mmseg_vbll.errors import DataError, VBLLError
from mmseg_vbll.inference.loading import read_checkpoint
from mmseg_vbll.inference.model_folder import CHECKPOINT
from mmseg_vbll.io.atomic import lock_folder, write_text
from mmseg_vbll.models.checkpoint_checks import mismatched_keys

#: In a checkpoint's meta, the digest of the `load_from` that its run started from.
START_KEY = "vbll_started_from"
_CLAIMED = "_vbll_claimed_work_dir"


def file_digest(path: str | None) -> str | None:
    """Return the SHA-256 of a local file, or None for anything else."""
    return hashlib.sha256(Path(path).read_bytes()).hexdigest() if path and Path(path).is_file() else None


def _data_root(cfg: Mapping[str, Any]) -> Path | None:
    settings = cfg.get("train_dataloader") or {}
    while settings.get("dataset"):
        settings = settings["dataset"]
    return Path(settings["data_root"]) if settings.get("data_root") else None


def _is_copy(old: Path, new: Path) -> bool:
    """Whether `old` has at least half of the first 100 files of `new`."""
    names = [path.relative_to(new) for path in itertools.islice(filter(Path.is_file, new.rglob("*")), 100)]
    equal, _, _ = filecmp.cmpfiles(old, new, names, shallow=False)
    return 2 * len(equal) >= len(names)


def _started_elsewhere(runner: Runner, meta: Mapping[str, Any], saved_cfg: Mapping[str, Any]) -> bool:
    """Whether a checkpoint's run is known to have started from other weights than the Runner's `load_from`."""
    start = Path(runner._load_from or "")
    is_model_folder = start.name == CHECKPOINT
    # mmseg's way to resume is to name one of the run's own checkpoints in `load_from`.
    if not is_model_folder and start.resolve().is_relative_to(Path(runner.work_dir).resolve()):
        return False
    if not (digest := file_digest(runner._load_from)):
        return False
    if saved_digest := meta.get(START_KEY) or file_digest(saved_cfg.get("load_from")):
        return saved_digest != digest
    return is_model_folder and bool(saved_cfg) and not saved_cfg.get("load_from")


def _describe_other_model(runner: Runner, checkpoint: Mapping[str, Any]) -> str | None:
    """Say what shows that the checkpoint is of another model, if anything does. Schedule and losses may differ."""
    saved_cfg = parse_config_text(checkpoint["meta"].get("cfg"))
    if mismatched := mismatched_keys(unwrapped_model(runner).state_dict(), checkpoint["state_dict"]):
        return f"its weights do not fit this config's, such as {mismatched[0]}"
    if _started_elsewhere(runner, checkpoint["meta"], saved_cfg):
        return f"it did not start from the weights in {runner._load_from}"
    old, new = _data_root(saved_cfg), _data_root(runner.cfg)
    if old and new and old.is_dir() and old.resolve() != new.resolve() and not _is_copy(old, new):
        return f"it learned from {old}, and this config reads {new}"
    return None


def _saved_checkpoints(runner: Runner) -> list[Path]:
    """Return the run's checkpoints, with the one to resume from last. A best one lacks the optimiser's state."""
    work_dir = Path(runner.work_dir)
    patterns = [(work_dir, r"(?:iter|epoch)_(\d+)\.pth")]
    for hook in runner.hooks:
        if isinstance(hook, CheckpointHook):
            folder = work_dir if hook.out_dir in (None, runner.work_dir) else Path(hook.out_dir, work_dir.name)
            patterns.append((folder, r"(\d+)".join(map(re.escape, re.split(r"\{.*?\}", hook.filename_tmpl)))))
    ranked = [
        (not match[1], int(match[2]), path)
        for folder, pattern in patterns
        for path in folder.glob("*")
        if (match := re.fullmatch(f"(best_.*_)?{pattern}", path.name))
    ]
    return [path for _, _, path in sorted(ranked)]


def _checkpoint_to_resume(runner: Runner) -> str | None:
    """Follow `last_checkpoint`, or go by file name: a kill can leave it empty, and a move makes it stale.

    Raises DataError if the folder's checkpoints are not this run's.
    """
    folder, saved = Path(runner.work_dir), _saved_checkpoints(runner)
    pointer = folder / "last_checkpoint"
    named = pointer.read_text().strip() if pointer.is_file() else ""
    if not runner._resume or runner._has_loaded:
        if saved or "://" in named:
            raise DataError(
                f"{saved[-1] if saved else named} is from an earlier run, whose checkpoints this one would "
                "replace. Add --resume to continue that run, or give this one another folder with --work-dir DIR."
            )
        return None
    if "://" in named:
        return named
    # A copy of a work folder must continue from its own files.
    latest = next(filter(Path.is_file, [folder / Path(named).name, Path(named), *saved[-1:]]), None)
    if latest and (difference := _describe_other_model(runner, read_checkpoint(latest))):
        raise DataError(
            f"{latest} is of another model: {difference}. Resume it with its own config, or give this one "
            "another folder with --work-dir DIR."
        )
    return str(latest) if latest else None


@contextmanager
def claim_work_dir(runner: Runner) -> Iterator[None]:
    """Lock the folder for training, and point a resuming Runner at its latest checkpoint, not at `load_from`.

    Every process must call this, and all raise the main one's error. The same Runner may claim again inside.
    """
    if getattr(runner, _CLAIMED, False):
        yield
        return
    with ExitStack() as held:
        latest, error = None, None
        if is_main_process():
            try:
                held.enter_context(lock_folder(Path(runner.work_dir)))
                latest = None if runner.iter else _checkpoint_to_resume(runner)
            except (VBLLError, OSError) as refusal:
                error = refusal
        outcome: list = [latest, error]
        broadcast_object_list(outcome)
        latest, error = outcome
        if error:
            raise error
        if latest:
            runner.logger.info(f"Resuming from the run's latest checkpoint, {latest}.")
            runner._load_from = latest
        elif runner._resume and not runner.iter:
            runner.logger.info(f"{runner.work_dir} has no checkpoint yet, so the run starts at step 0.")
            runner._resume = False
        setattr(runner, _CLAIMED, True)
        held.callback(delattr, runner, _CLAIMED)
        yield


def _restore_saved_config(runner: Runner) -> None:
    """Put back the config of the run that owns the folder, from the copy in that run's log folder."""
    source, checkpoints = Path(runner.cfg.filename or ""), _saved_checkpoints(runner)
    saved = Path(runner.work_dir, source.name)
    # A config that is run from inside its work folder may hold the user's edits.
    if not checkpoints or source.suffix != ".py" or saved.resolve() == source.resolve():
        return
    # Unless a config sets it, an experiment's name is its config's, followed by the name of its log folder.
    owner = str(read_checkpoint(checkpoints[-1])["meta"].get("experiment_name"))
    name = runner.experiment_name.removesuffix(runner.timestamp)
    if match := re.fullmatch(re.escape(name) + r"([\d_]+)", owner):
        write_text(saved, Path(runner.work_dir, match[1], "vis_data/config.py").read_text(encoding="utf-8"))


def check_work_dir(runner: Runner) -> None:
    """Claim the folder for a moment. If that is refused, undo the Runner's overwriting of the config there.

    A Runner saves its config in its constructor, before any hook can stop it.
    """
    try:
        with claim_work_dir(runner):
            pass
    except DataError:
        if is_main_process():
            with suppress(VBLLError, OSError):
                _restore_saved_config(runner)
        raise
