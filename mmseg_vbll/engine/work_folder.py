"""Keep a work folder for one training run: lock it, and never replace or continue another run's checkpoints."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from mmengine.dist import broadcast_object_list, is_main_process
from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner

from mmseg_vbll.engine.run_identity import difference_from
from mmseg_vbll.errors import DataError, VBLLError
from mmseg_vbll.inference.reading import read_checkpoint
from mmseg_vbll.io.atomic import lock_folder

_CLAIMED = "_vbll_claimed_work_dir"


def _saved_checkpoints(runner: Runner) -> list[Path]:
    """The run's checkpoints, with the one to resume from last. A best one lacks the optimiser's state."""
    folder = Path(runner.work_dir)
    places = [(folder, r"(?:iter|epoch)_(\d+)\.pth")]
    for hook in (hook for hook in runner.hooks if isinstance(hook, CheckpointHook)):
        own = folder if hook.out_dir in (None, runner.work_dir) else Path(hook.out_dir, folder.name)
        places.append((own, r"(\d+)".join(map(re.escape, re.split(r"\{.*?\}", hook.filename_tmpl)))))
    found = [
        (not name[1], int(name[2]), path)
        for own, pattern in places
        for path in own.glob("*")
        if (name := re.fullmatch(f"(best_.*_)?{pattern}", path.name))
    ]
    return [path for *_, path in sorted(found)]


def _checkpoint_to_resume(runner: Runner) -> str | None:
    """Follow `last_checkpoint`, or go by file name: a kill can leave it empty, and a move makes it stale."""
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
    if latest and (difference := difference_from(runner, read_checkpoint(latest))):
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
        outcome: list = [None]
        if is_main_process():
            try:
                held.enter_context(lock_folder(Path(runner.work_dir)))
                outcome[0] = None if runner.iter else _checkpoint_to_resume(runner)
            except (VBLLError, OSError) as error:
                outcome[0] = error
        broadcast_object_list(outcome)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        if outcome[0]:
            runner.logger.info(f"Resuming from the run's latest checkpoint, {outcome[0]}.")
            runner._load_from = outcome[0]
        elif runner._resume and not runner.iter:
            runner.logger.info(f"{runner.work_dir} has no checkpoint yet, so the run starts at step 0.")
            runner._resume = False
        setattr(runner, _CLAIMED, True)
        held.callback(delattr, runner, _CLAIMED)
        yield
