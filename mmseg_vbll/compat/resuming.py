"""mmengine trusts `last_checkpoint`, prefers `load_from` to it, and then loads every past batch again."""

import itertools
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmengine.dataset import InfiniteSampler
from mmengine.hooks import CheckpointHook, Hook
from mmengine.runner import IterBasedTrainLoop, Runner

_RATES = {"param_groups", "base_param_settings"}


def _latest_checkpoint(runner: Runner) -> str | None:
    """A kill can leave `last_checkpoint` empty, and moving the work folder leaves it pointing elsewhere."""
    folder = Path(runner.work_dir)
    pointer = folder / "last_checkpoint"
    named = pointer.read_text().strip() if pointer.is_file() else ""
    # A copy of a work folder must go on from its own files.
    for candidate in (str(folder / Path(named).name), named):
        if "://" in candidate or Path(candidate).is_file():
            return candidate
    found: dict[int, Path] = {}
    for hook in runner.hooks:
        if isinstance(hook, CheckpointHook):
            pattern = r"(\d+)".join(map(re.escape, re.split(r"\{.*?\}", hook.filename_tmpl)))
            own = folder if hook.out_dir in (None, runner.work_dir) else Path(hook.out_dir, folder.name)
            found |= {int(step[1]): path for path in own.glob("*") if (step := re.fullmatch(pattern, path.name))}
    return str(found[max(found)]) if found else None


def resume_from_latest(runner: Runner) -> None:
    if not runner._resume or runner._has_loaded:
        return
    latest = _latest_checkpoint(runner)
    if latest is not None:
        runner.logger.info(f"Resuming from the run's latest checkpoint, {latest}.")
        runner._load_from = latest
    else:
        runner.logger.warning(f"{runner.work_dir} has nothing to resume. Starting at step 0.")
        runner._resume = False


class QuickResume(Hook):
    """Moves the schedule and the sampler to the resumed step, without loading any batch."""

    priority = "LOWEST"
    _finished_at: int | None = None

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        """mmengine restores the old schedule, under which a lengthened run would train at a rate of 0."""
        saved, schedulers = checkpoint.get("param_schedulers"), runner.param_schedulers
        if not (runner._resume and isinstance(saved, list) and isinstance(schedulers, list)):
            return
        if [(state["begin"], state["end"]) for state in saved] == [(own.begin, own.end) for own in schedulers]:
            return
        runner.logger.info("The schedule has changed. The learning rate goes on from this step of the new one.")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `scheduler.step")
            for step in range(checkpoint["meta"]["iter"]):
                for scheduler in schedulers:
                    if not scheduler.by_epoch or step < checkpoint["meta"]["epoch"]:
                        scheduler.step()
        checkpoint["param_schedulers"] = [scheduler.state_dict() for scheduler in schedulers]
        if "optimizer" in checkpoint:
            fresh = runner.optim_wrapper.state_dict()
            checkpoint["optimizer"] |= {key: fresh[key] for key in fresh.keys() & _RATES}

    def before_train_epoch(self, runner: Runner) -> None:
        loop, step = runner.train_loop, runner.iter
        if not isinstance(loop, IterBasedTrainLoop) or step == 0:
            return
        loader, epoch = loop.dataloader, 0
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        if isinstance(sampler, InfiniteSampler):
            used = step * getattr(loader.batch_sampler, "batch_size", 1)
            sampler.indices = itertools.islice(sampler._indices_of_rank(), used, None)
        elif hasattr(sampler, "set_epoch"):
            epoch = step // len(loader)
            sampler.set_epoch(epoch)

        kind = type(loop.dataloader_iterator)

        def batches() -> Iterator[Any]:
            loop._iter = step
            fresh = loop.dataloader_iterator = kind(loader)
            fresh._epoch = epoch
            yield next(fresh)

        # The loop replays as many batches as it counts steps, so it counts none until it asks for a batch.
        loop._iter, loop.dataloader_iterator = 0, batches()
        self._finished_at = step if step >= loop.max_iters else None
        loop.stop_training |= self._finished_at is not None

    def after_train_epoch(self, runner: Runner) -> None:
        if self._finished_at:
            runner.train_loop._iter = self._finished_at
