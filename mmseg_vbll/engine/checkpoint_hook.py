"""Save checkpoints so that a crash, a full disk or a diverged step never costs an earlier one."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process
from mmengine.hooks import CheckpointHook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from mmseg_vbll.errors import TrainingError
from mmseg_vbll.io.atomic import atomic_write

CHECKPOINTS_KEPT = "Earlier checkpoints are intact, and --resume continues from the latest."


class _DeferredRemoval:
    """A view of a file backend that lists the files to remove, and leaves them in place."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self.paths: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def remove(self, path: str) -> None:
        self.paths.add(path)


class _AtomicSaver:
    """A view of a Runner whose `save_checkpoint` writes a temporary file, and renames it on success."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    def save_checkpoint(self, out_dir: str, filename: str, *args: Any, **kwargs: Any) -> None:
        if not is_main_process():
            return
        # A step with a finite loss can still have a NaN gradient.
        for name, values in self._runner.model.named_parameters():
            if not values.isfinite().all():
                raise TrainingError(
                    f"{name} is not finite, so {filename} is not saved. {CHECKPOINTS_KEPT} "
                    "Lower the learning rate."
                )
        if "://" in str(out_dir):  # An object store has no partly written files, and cannot rename.
            return self._runner.save_checkpoint(out_dir, filename, *args, **kwargs)
        path = Path(out_dir, filename)
        try:
            with atomic_write(path) as file:
                self._runner.save_checkpoint(str(path.parent), Path(file.name).name, *args, **kwargs)
        except OSError as error:
            raise TrainingError(
                f"{path} could not be written ({error.strerror or error}). {CHECKPOINTS_KEPT} "
                "Check the disk first."
            ) from error


@HOOKS.register_module()
class SafeCheckpointHook(CheckpointHook):
    """A CheckpointHook that saves atomically, deletes old checkpoints afterwards, and never saves NaN weights.

    mmengine's hook deletes first, and then writes under the final name. The arguments are the same.
    """

    file_backend: Any

    @contextmanager
    def _saving(self, runner: Any) -> Iterator[_AtomicSaver]:
        """Yield the Runner to save with. Files that mmengine removes inside are removed only after success."""
        if isinstance(runner, _AtomicSaver):  # Saving the best checkpoint also saves the latest again.
            yield runner
            return
        backend = self.file_backend
        removals = self.file_backend = _DeferredRemoval(backend)
        try:
            yield _AtomicSaver(runner)
        finally:
            self.file_backend = backend
        # After a resume, the new file can have the name of the one that it replaces.
        best = [getattr(self, "best_ckpt_path", None), *getattr(self, "best_ckpt_path_dict", {}).values()]
        for path in removals.paths - {self.last_ckpt, *best}:
            backend.remove(path)

    def _save_checkpoint_with_step(self, runner: Runner, step: int, meta: dict) -> None:
        with self._saving(runner) as saver:
            super()._save_checkpoint_with_step(saver, step, meta)

    def _save_best_checkpoint(self, runner: Runner, metrics: dict) -> None:
        if self.save_best:
            # A score on strokes is not the model's, but it still ranks one run's checkpoints.
            metrics = {name.replace("strokes_only.", ""): value for name, value in metrics.items()} | metrics
            with self._saving(runner) as saver:
                super()._save_best_checkpoint(saver, metrics)
