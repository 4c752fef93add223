"""Keep the maps true to the weights in training: refit `novelty`, and set `unknown` and the width when saving."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import broadcast, is_main_process
from mmengine.hooks import EMAHook
from mmengine.runner import Runner
from torch import Tensor

from mmseg_vbll.compat.runner import unwrapped_model
from mmseg_vbll.datasets.wrappers import Entry, unique_images, unseen
from mmseg_vbll.errors import ConfigError
from mmseg_vbll.fitting.held_out import calibrate_unknown, sample_outputs
from mmseg_vbll.fitting.labelled_images import LabelledImages, evenly_spaced, val_has_classes, void_unknown_objects
from mmseg_vbll.fitting.sampling import NOVELTY_PIXELS, nearest_rows
from mmseg_vbll.fitting.width import set_depth_width, set_width_by_gap
from mmseg_vbll.models import UncertaintyEncoderDecoder
from mmseg_vbll.models.scorers import FittedScorer
from mmseg_vbll.models.segmentors.base import CheckedModel

_MAX_INTERVAL, _HELD_OUT_IMAGES = 200, 32


def _ema_models(runner: Runner) -> list[Any]:
    """Return EMAHook's averaged copy of the model, if any. That is the one that is tested and saved."""
    return [hook.ema_model.module for hook in runner.hooks if isinstance(hook, EMAHook)]


class NoveltyUpdate:
    """Samples features from the training batches, and refits novelty on them at intervals.

    An interval is a twentieth of the schedule, and at most 200 steps. The last one ends with the last step.
    """

    def __init__(self, runner: Runner, name: str, head: Any) -> None:
        self._head, self._name = head, name
        self._rows: list[Tensor] = []
        self._labelled: list[Tensor] = []
        self._interval = min(max(runner.max_iters // 20, 1), _MAX_INTERVAL)
        # A separate generator leaves the random numbers of training unchanged.
        self._generator = torch.Generator(head.conv_seg.weight.device).manual_seed(runner.iter)
        head.observer = self._observe

    def close(self) -> None:
        self._head.observer = None

    @torch.no_grad()
    def _observe(self, maps: Sequence[Tensor], labelled: Tensor) -> None:
        count = min(NOVELTY_PIXELS // (self._interval * len(labelled)) + 1, maps[0][0, 0].numel())
        grid = 2 * torch.rand(len(labelled), 1, count, 2, generator=self._generator, device=labelled.device) - 1
        self._rows.append(nearest_rows(maps, grid, self._head.align_corners))
        self._labelled.append(nearest_rows([labelled[:, None].float()], grid, False)[:, 0])

    @torch.no_grad()
    def step(self, runner: Runner) -> None:
        """Refit, if this training step ends an interval."""
        if not self._rows or (runner.iter > 0 and (runner.max_iters - runner.iter - 1) % self._interval):
            return
        rows = torch.cat(self._rows)
        # Mixed precision lets a step overflow now and then.
        rows = rows[(torch.cat(self._labelled) > 0) & rows.isfinite().all(1)]
        self._rows, self._labelled = [], []
        if len(rows) > 1 and is_main_process():
            self._head.fit_novelty(rows, rows.new_ones(len(rows)))
        for buffer in self._head.novelty.buffers():
            broadcast(buffer)
        # The averaged copy may already have had its last update.
        for averaged in _ema_models(runner):
            averaged.get_submodule(self._name).novelty.load_state_dict(self._head.novelty.state_dict())


def _segmentors(runner: Runner) -> list[Any]:
    """Return a Bayesian model and any averaged copy of it. A checkpoint holds the weights of the last."""
    model = unwrapped_model(runner)
    return [model, *_ema_models(runner)] if isinstance(model, CheckedModel) else []


def _calibrated_parts(model: Any) -> dict[str, FittedScorer]:
    """Return what held-out images set, by its prefix in a checkpoint."""
    has_unknown = isinstance(model, UncertaintyEncoderDecoder)
    scorers = (model.unknown_scorer, model.familiarity_scorer) if has_unknown else ()
    return {"width.": model.width} | {f"scorers.{type(scorer).__name__}.": scorer for scorer in scorers}


def forget_calibration(runner: Runner) -> None:
    """Drop what a loaded checkpoint had of that, which stops being true once the weights change."""
    for model in _segmentors(runner):
        for part in _calibrated_parts(model).values():
            part.reset()


def held_out_images(runner: Runner, train_paths: Sequence[Path]) -> list[Entry]:
    """Return some evenly spaced validation images that are not training images."""
    if runner.val_loop is None or not val_has_classes(runner.cfg) or not _segmentors(runner):
        return []
    return evenly_spaced(unseen(list(unique_images(runner.val_dataloader.dataset)), train_paths), _HELD_OUT_IMAGES)


def _calibrate(runner: Runner, model: Any, held_out: Sequence[Entry]) -> None:
    images = [dataset[index] for dataset, index in held_out]
    is_depth = not isinstance(model, UncertaintyEncoderDecoder)
    images = [image for image in images if ("gt_depth_map" if is_depth else "gt_sem_seg") in image["data_samples"]]
    if not images:
        return
    if not is_depth:
        for image in images:
            void_unknown_objects(image["data_samples"].gt_sem_seg.data, runner.cfg, model.decode_head.ignore_index)
        calibrate_unknown(model, sample := sample_outputs(model, images))
    if not runner.cfg.get("train_dataloader"):
        raise ConfigError("The width needs the training images' settings. Build the Runner with `from_cfg`.")
    train = LabelledImages(runner.cfg, "train").subset(_HELD_OUT_IMAGES)
    if is_depth:
        set_depth_width(model, train, images)
    else:
        set_width_by_gap(model, train, sample)


def add_calibration(runner: Runner, checkpoint: dict, held_out: Sequence[Entry]) -> None:
    """Set the scale of `unknown` and the posterior's width on held-out images, in the checkpoint alone."""
    if not (segmentors := _segmentors(runner)):
        return
    model = segmentors[-1]
    modes = {module: module.training for module in model.modules()}
    try:
        _calibrate(runner, model.eval(), held_out)
    except Exception as error:  # Whatever fails here, the checkpoint must still be saved.
        runner.logger.warning(
            f"This checkpoint's epistemic map stays raw, and it may have no `unknown` map: {error!r}"
        )
    finally:
        for module, training in modes.items():
            module.training = training
    for prefix, part in _calibrated_parts(model).items():
        checkpoint["state_dict"].update(
            {name: values.cpu() for name, values in part.state_dict(prefix=prefix).items()}
        )
        part.reset()
