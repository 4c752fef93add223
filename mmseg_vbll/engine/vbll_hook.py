"""The hook that connects a Bayesian head and the data checks to the Runner."""

import itertools
import math
import sys
from pathlib import Path
from typing import Any

from mmengine.dataset import InfiniteSampler
from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.optim import BaseOptimWrapper
from mmengine.registry import HOOKS
from mmengine.runner import EpochBasedTrainLoop, Runner
from mmseg.models import SegTTAModel

from mmseg_vbll.compat.legacy_runner import STOCK_TTA_ERROR
from mmseg_vbll.datasets import provenance
from mmseg_vbll.datasets.checks import Split
from mmseg_vbll.datasets.seen_images import Entry, image_paths
from mmseg_vbll.datasets.validation import check_datasets, describe_dataset
from mmseg_vbll.datasets.wrappers import unique_images, unwrap_datasets
from mmseg_vbll.engine.checkpoint_hook import CHECKPOINTS_KEPT
from mmseg_vbll.engine.head_setup import set_dataset_size, set_up_optimizer
from mmseg_vbll.engine.loops import sampler_of
from mmseg_vbll.engine.novelty_update import NoveltyUpdate
from mmseg_vbll.engine.resuming import apply_changed_schedule, warn_if_finished
from mmseg_vbll.engine.run_identity import START_KEY, digest_of
from mmseg_vbll.engine.unknown_scale import add_unknown_scale, forget_unknown_scale, held_out_images
from mmseg_vbll.engine.work_folder import claim_work_dir
from mmseg_vbll.errors import ConfigError, TrainingError
from mmseg_vbll.models.heads.base import PosteriorHead

_SIZES_KEY = "vbll_dataset_sizes"


def _bayesian_heads(runner: Runner) -> dict[str, PosteriorHead]:
    model = runner.model.module if is_model_wrapper(runner.model) else runner.model
    return {name: module for name, module in model.named_modules() if isinstance(module, PosteriorHead)}


def _refuse_unusable_settings(runner: Runner) -> None:
    if any(isinstance(module, SegTTAModel) for module in runner.model.modules()) and _bayesian_heads(runner):
        raise ConfigError(STOCK_TTA_ERROR)
    loop = runner._train_loop
    if isinstance(loop, EpochBasedTrainLoop) and isinstance(sampler_of(loop.dataloader), InfiniteSampler):
        raise ConfigError(
            "train_cfg counts epochs, but with InfiniteSampler the first epoch never ends. "
            "Set train_dataloader.sampler.type='DefaultSampler'."
        )


@HOOKS.register_module()
class VBLLHook(Hook):
    """Checks the data and the checkpoint before a run, and sets up any Bayesian head for training.

    For a Bayesian head it sets |D|, exempts the posterior from weight decay, clips gradients, refits novelty,
    and sets the scale of `unknown` in each checkpoint.
    For any model it resumes from the latest checkpoint, and stops at a loss that is not finite.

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

    def before_run(self, runner: Runner) -> None:
        _refuse_unusable_settings(runner)
        # Only `train` has built the optimiser. Its loop claims the folder too, but after the long checks.
        if isinstance(runner.optim_wrapper, BaseOptimWrapper) and "train" not in self._seen_splits:
            with claim_work_dir(runner):
                pass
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
        self._meta[START_KEY] = meta.get(START_KEY) if runner._resume else digest_of(runner._load_from)
        if runner._resume:
            apply_changed_schedule(runner, checkpoint)
        elif self._seen_splits <= {"train", "val"} and "train" in self._seen_splits:
            return  # A new training run may start from a model of other data.
        # Every way to run mmseg's scripts leaves their flags in `sys.argv`.
        given = list(itertools.dropwhile(lambda argument: not argument.startswith("--cfg"), sys.argv))
        provenance.check_config(meta, runner.cfg, "The checkpoint", given=given)
        for split in self._splits[-1:]:
            provenance.check_class_order(meta, split.classes, "The checkpoint")
            images = [pair.image for pair in split.pairing.pairs]
            provenance.check_config(
                meta, runner.cfg, "The checkpoint", split.image_format, split.encoding, given, images
            )

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        if heads := _bayesian_heads(runner):
            checkpoint["meta"][_SIZES_KEY] = {name: head.dataset_size for name, head in heads.items()}
        add_unknown_scale(runner, checkpoint, self._held_out)
        checkpoint["meta"].update(self._meta)

    def before_train(self, runner: Runner) -> None:
        heads = _bayesian_heads(runner)
        for name, head in heads.items():
            set_dataset_size(runner, name, head, self._saved_sizes.get(name))
            set_up_optimizer(runner, head)
        self._novelty = [NoveltyUpdate(runner, *item) for item in heads.items() if hasattr(item[1], "observer")]
        images = image_paths(unique_images(runner.train_dataloader.dataset))
        others = image_paths(unique_images(runner.val_dataloader.dataset)) if runner.val_loop else []
        for split in (split for split in self._splits if split.name == "train"):
            record = provenance.data_record(split.image_format, split.encoding, runner.cfg, images, others)
            self._meta[provenance.META_KEY] = record
        self._held_out = held_out_images(runner, images)
        forget_unknown_scale(runner)
        warn_if_finished(runner)

    def after_train_iter(self, runner: Runner, outputs: dict | None = None, **kwargs: Any) -> None:
        # mmengine's logging has just read these from the device, so this adds no synchronisation.
        terms = {name: float(value.detach()) for name, value in (outputs or {}).items() if "loss" in name}
        if diverged := [f"{name} is {value}" for name, value in terms.items() if not math.isfinite(value)]:
            # The first is the total, which says less than its terms.
            raise TrainingError(
                f"Training stopped at step {runner.iter + 1}, where {', '.join(diverged[1:] or diverged)}. "
                f"{CHECKPOINTS_KEPT} Lower the learning rate first, or train without --amp."
            )
        for update in self._novelty:
            update.step(runner)

    def after_train(self, runner: Runner) -> None:
        for update in self._novelty:
            update.close()
