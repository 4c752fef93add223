"""mmengine writes a checkpoint under its final name, and deletes the old one before it starts."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process
from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner

from mmseg_vbll.errors import TrainingError

KEPT = "Earlier checkpoints are as they were, and --resume goes on from the last."


class _LateRemoval:
    """A file backend that only notes what it is asked to remove."""

    def __init__(self, backend: Any) -> None:
        self.backend = backend
        self.doomed: list[str] = []
        self.remove = self.doomed.append

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backend, name)


def _removing_afterwards(hook: Any, save: Callable[..., None]) -> Callable[..., None]:
    def wrapped(*args: Any, **kwargs: Any) -> None:
        late = hook.file_backend = _LateRemoval(hook.file_backend)
        try:
            save(*args, **kwargs)
        finally:
            hook.file_backend = late.backend
        # A resumed run can write the very name that it replaces.
        current = [hook.last_ckpt, getattr(hook, "best_ckpt_path", None)]
        for path in set(late.doomed) - {*current, *getattr(hook, "best_ckpt_path_dict", {}).values()}:
            late.backend.remove(path)

    return wrapped


def _saving_whole(runner: Runner, save: Callable[..., None]) -> Callable[..., None]:
    def wrapped(out_dir: str, filename: str, *args: Any, **kwargs: Any) -> None:
        if not is_main_process():
            return
        # A step can spoil the weights while its loss is still finite.
        for name, values in runner.model.named_parameters():
            if not values.isfinite().all():
                raise TrainingError(
                    f"{name} is not finite, so {filename} is not saved. {KEPT} Lower the learning rate."
                )
        if "://" in str(out_dir):  # An object store has no half-written files, and no renaming.
            return save(out_dir, filename, *args, **kwargs)
        final, partial = Path(out_dir, filename), Path(out_dir, f"{filename}.part")
        try:
            save(out_dir, f"{filename}.part", *args, **kwargs)
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(final)
        except OSError as error:
            raise TrainingError(f"{final} could not be written ({error}). {KEPT} Check the disk first.") from error
        finally:
            partial.unlink(missing_ok=True)

    return wrapped


def save_checkpoints_whole(runner: Runner) -> None:
    """Changes this Runner and its hooks, and none of mmengine's classes."""
    runner.save_checkpoint = _saving_whole(runner, runner.save_checkpoint)
    for hook in runner.hooks:
        if isinstance(hook, CheckpointHook):
            for method in ("_save_checkpoint_with_step", "_save_best_checkpoint"):
                setattr(hook, method, _removing_afterwards(hook, getattr(hook, method)))
