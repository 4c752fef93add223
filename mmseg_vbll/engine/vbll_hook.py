"""The hook that connects a Bayesian head and the data checks to the Runner."""

import itertools
import sys
from pathlib import Path
from typing import Any

from mmengine.dataset import InfiniteSampler
from mmengine.hooks import Hook
from mmengine.optim import BaseOptimWrapper
from mmengine.registry import HOOKS
from mmengine.runner import EpochBasedTrainLoop, Runner
from mmseg.models import SegTTAModel

from mmseg_vbll.compat.deferred_log import defer_logging
from mmseg_vbll.compat.runner import unwrapped_model
from mmseg_vbll.datasets import provenance
from mmseg_vbll.datasets.checks import Split
from mmseg_vbll.datasets.object_shapes import cleaning_of_splits
from mmseg_vbll.datasets.validation import check_datasets, describe_dataset
from mmseg_vbll.datasets.wrappers import Entry, image_paths, unique_images, unwrap_datasets
from mmseg_vbll.engine.divergence import DivergenceGuard
from mmseg_vbll.engine.loops import sampler_of
from mmseg_vbll.engine.optimizer import (
    apply_changed_schedule,
    clip_gradients_by_default,
    move_step_counts_to_cpu,
    rebuild_with_parameter_groups,
    remove_weight_decay,
)
from mmseg_vbll.engine.parameter_groups import LAYOUT_KEY, merge_groups, split_groups
from mmseg_vbll.engine.scorer_updates import (
    NoveltyUpdate,
    add_calibration,
    forget_calibration,
    held_out_images,
)
from mmseg_vbll.engine.work_folder import START_KEY, check_work_dir, file_digest
from mmseg_vbll.errors import ConfigError
from mmseg_vbll.models.heads.base import HOOK_PRESENT, STOCK_TTA_ERROR, PosteriorHead
from mmseg_vbll.models.heads.bayesian import BayesianHead
from mmseg_vbll.objects.settings import OBJECTS_KEY

_SIZES_KEY = "vbll_dataset_sizes"


def _bayesian_heads(runner: Runner) -> dict[str, PosteriorHead]:
    modules = unwrapped_model(runner).named_modules()
    return {name: module for name, module in modules if isinstance(module, PosteriorHead)}


def _refuse_unusable_settings(runner: Runner) -> None:
    if any(isinstance(module, SegTTAModel) for module in runner.model.modules()) and _bayesian_heads(runner):
        raise ConfigError(STOCK_TTA_ERROR)
    loop = runner._train_loop
    if isinstance(loop, EpochBasedTrainLoop) and isinstance(sampler_of(loop.dataloader), InfiniteSampler):
        raise ConfigError(
            "train_cfg counts epochs, but with InfiniteSampler the first epoch never ends. "
            "Set train_dataloader.sampler.type='DefaultSampler'."
        )


def _warn_if_finished(runner: Runner) -> None:
    """Say how to train further, if a resumed run has no steps left."""
    if isinstance(runner.train_loop, EpochBasedTrainLoop):
        setting, done, total = "max_epochs", runner.epoch, runner.max_epochs
    else:
        setting, done, total = "max_iters", runner.iter, runner.max_iters
    if done >= total:
        runner.logger.warning(
            f"Nothing is trained: the checkpoint has reached {done} of train_cfg.{setting}={total}. To continue, "
            "raise that and the scheduler's `end` (`steps` in a config from `init`). To start a new run from "
            "these weights, as after adding images, replace --resume with "
            f"--work-dir NEW_DIR --cfg-options load_from={runner._load_from}"
        )


@HOOKS.register_module()
class VBLLHook(Hook):
    """Checks the data and the checkpoint before a run, and sets up any Bayesian head for training.

    For a Bayesian head it sets |D|, exempts the posterior from weight decay, clips gradients, merges the
    optimiser's groups, refits novelty, and sets the scale of `unknown` and the width in each checkpoint.
    For any model it resumes from the latest checkpoint, logs without waiting for a GPU, and stops a diverged run.

    Args:
        check_data: whether to read every image and mask before the run.
    """

    # After EMAHook, whose averaged model gets the refitted novelty, and before a checkpoint is saved.
    priority = "BELOW_NORMAL"

    def __init__(self, check_data: bool = True) -> None:
        self.check_data = check_data
        self._seen_splits: set[str] = set()
        self._splits: list[Split] = []
        self._meta: dict[str, Any] = {}
        self._held_out: list[Entry] = []
        self._saved_sizes: dict[str, float] = {}
        self._novelty: list[NoveltyUpdate] = []
        self._layout: dict[str, Any] | None = None
        self._guard: DivergenceGuard | None = None

    def before_run(self, runner: Runner) -> None:
        runner.message_hub.update_info(HOOK_PRESENT, True, resumed=False)
        _refuse_unusable_settings(runner)
        # Only `train` has built the optimiser.
        if isinstance(runner.optim_wrapper, BaseOptimWrapper) and "train" not in self._seen_splits:
            # The loop claims the folder too, but after the long checks.
            check_work_dir(runner)
            if _bayesian_heads(runner) and runner.iter == 0:
                rebuild_with_parameter_groups(runner)
        self._check_new_splits(runner)

    def _check_new_splits(self, runner: Runner) -> None:
        # The public attributes would build loops that this run does not use.
        loops = dict(train=runner._train_loop, val=runner._val_loop, test=runner._test_loop)
        datasets = {
            name: loop.dataloader.dataset
            for name, loop in loops.items()
            if hasattr(loop, "dataloader") and name not in self._seen_splits
        }
        if not datasets:
            return
        if self.check_data:
            for warning in check_datasets(runner.cfg, datasets, Path(runner.work_dir, "checked_data.txt")):
                runner.logger.warning(warning)
        self._seen_splits |= datasets.keys()
        name, dataset = next(iter(datasets.items()))
        if split := describe_dataset(runner.cfg, name, unwrap_datasets(dataset)[0]):
            self._splits.append(split)

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        meta = checkpoint.get("meta") or {}
        self._saved_sizes = meta.get(_SIZES_KEY, {})
        self._meta[START_KEY] = meta.get(START_KEY) if runner._resume else file_digest(runner._load_from)
        # A Runner that has trained before has merged its groups already.
        if not self._layout:
            split_groups(checkpoint)
        move_step_counts_to_cpu(checkpoint)
        if runner._resume:
            apply_changed_schedule(runner, checkpoint)
        elif self._seen_splits <= {"train", "val"} and "train" in self._seen_splits:
            return  # A new training run may start from a model of other data.
        # Every way to run mmseg's scripts leaves their flags in `sys.argv`.
        given = list(itertools.dropwhile(lambda argument: not argument.startswith("--cfg"), sys.argv))
        provenance.check_config(meta, runner.cfg, "The checkpoint", given=given)
        if self._splits:
            split = self._splits[-1]
            provenance.check_class_order(meta, split.classes, "The checkpoint")
            images = [pair.image for pair in split.pairing.pairs]
            provenance.check_config(
                meta, runner.cfg, "The checkpoint", split.image_format, split.encoding, given, images
            )

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        if heads := _bayesian_heads(runner):
            checkpoint["meta"][_SIZES_KEY] = {name: head.dataset_size for name, head in heads.items()}
        if self._layout:
            checkpoint[LAYOUT_KEY] = self._layout
        add_calibration(runner, checkpoint, self._held_out)
        checkpoint["meta"].update(self._meta)
        # On resuming, mmengine warns of each key that is listed as not resumed. This dict is the MessageHub's own.
        hub = checkpoint["message_hub"]
        hub["resumed_keys"] = {key: resumed for key, resumed in hub["resumed_keys"].items() if key != HOOK_PRESENT}

    def before_train(self, runner: Runner) -> None:
        heads = _bayesian_heads(runner)
        for name, head in heads.items():
            self._set_dataset_size(runner, name, head)
            remove_weight_decay(runner.optim_wrapper.optimizer, head.posterior_parameters())
            clip_gradients_by_default(runner)
        # A stock model keeps its groups, so that mmseg alone can resume it.
        if heads and not self._layout:
            self._layout = merge_groups(runner)
        defer_logging(runner)
        self._guard = DivergenceGuard(runner)
        self._novelty = [
            NoveltyUpdate(runner, name, head) for name, head in heads.items() if isinstance(head, BayesianHead)
        ]
        images = image_paths(unique_images(runner.train_dataloader.dataset))
        others = image_paths(unique_images(runner.val_dataloader.dataset)) if runner.val_loop else []
        for split in self._splits:
            if split.name == "train":
                record = provenance.data_record(split.image_format, split.encoding, runner.cfg, images, others)
                self._meta[provenance.META_KEY] = record
        if train := [split for split in self._splits if split.name == "train" and split.masks]:
            self._meta[OBJECTS_KEY] = cleaning_of_splits(train, len(train[0].classes))
        self._held_out = held_out_images(runner, images)
        forget_calibration(runner)
        _warn_if_finished(runner)

    def _set_dataset_size(self, runner: Runner, name: str, head: PosteriorHead) -> None:
        """Set |D| unless the config does. A resumed run keeps the value in its checkpoint."""
        if head.dataset_size is None:
            # Repeats of an image are no new evidence.
            size = sum(1 for _ in unique_images(runner.train_dataloader.dataset)) * head.effective_pixels
            saved = self._saved_sizes.get(name)
            head.dataset_size = size if runner.iter == 0 or saved is None else saved
            if head.dataset_size != size:
                runner.logger.warning(
                    f"This config gives |D| = {size:,.0f}, but the resumed run keeps its {saved:,.0f}. "
                    f"To change it, set model.{name}.dataset_size."
                )
        runner.logger.info(f"{name}: the KL terms are divided by |D| = {head.dataset_size:,.0f}")

    def after_train_iter(self, runner: Runner, outputs: dict | None = None, **kwargs: Any) -> None:
        if self._guard:
            self._guard.step(outputs or {})
        for update in self._novelty:
            update.step(runner)

    def before_val(self, runner: Runner) -> None:
        if self._guard:
            self._guard.check()

    after_train_epoch = before_val

    def after_train(self, runner: Runner) -> None:
        for update in self._novelty:
            update.close()
