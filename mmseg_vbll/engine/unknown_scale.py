"""Give each checkpoint of a training run the scale of its `unknown` map, from validation images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmengine.hooks import EMAHook
from mmengine.model import is_model_wrapper
from mmengine.runner import Runner

from mmseg_vbll.compat.configs import metrics_of
from mmseg_vbll.datasets.seen_images import Entry, unseen
from mmseg_vbll.datasets.wrappers import unique_images
from mmseg_vbll.fitting.held_out import calibrate_unknown, sample_outputs
from mmseg_vbll.models import UncertaintyEncoderDecoder

_IMAGES = 16


def _segmentors(runner: Runner) -> list[UncertaintyEncoderDecoder]:
    """The model, and then any EMA copy of it. The last is the one whose weights a checkpoint holds."""
    model = runner.model.module if is_model_wrapper(runner.model) else runner.model
    averaged = [hook.ema_model.module for hook in runner.hooks if isinstance(hook, EMAHook)]
    return [model, *averaged] if isinstance(model, UncertaintyEncoderDecoder) else []


def forget_unknown_scale(runner: Runner) -> None:
    """A loaded scale stops being true once the weights change."""
    for model in _segmentors(runner):
        model.unknown_scorer.reset()
        model.familiarity_scorer.reset()


def held_out_images(runner: Runner, learned: Sequence[Path]) -> list[Entry]:
    """Some evenly spaced validation images that are not among the `learned` ones."""
    anomaly_masks = any(metric.get("anomaly_masks") for metric in metrics_of(runner.cfg, "val"))
    if runner.val_loop is None or anomaly_masks or not _segmentors(runner):
        return []
    entries = unseen(list(unique_images(runner.val_dataloader.dataset)), learned)
    count = min(len(entries), _IMAGES)
    return [entries[index * len(entries) // count] for index in range(count)]


def _load(runner: Runner, entries: Sequence[Entry], ignore_index: int) -> list[dict[str, Any]]:
    """Those that have class labels, with unknown objects as void."""
    metrics, images = metrics_of(runner.cfg, "val"), [dataset[index] for dataset, index in entries]
    images = [image for image in images if "gt_sem_seg" in image["data_samples"]]
    for mask in (image["data_samples"].gt_sem_seg.data for image in images):
        for label in (label for metric in metrics for label in metric.get("unknown_ids", ())):
            mask[mask == label] = ignore_index
    return images


def add_unknown_scale(runner: Runner, checkpoint: dict, held_out: Sequence[Entry]) -> None:
    for model in _segmentors(runner)[-1:]:
        modes = {module: module.training for module in model.modules()}
        try:
            if images := _load(runner, held_out, model.decode_head.ignore_index):
                calibrate_unknown(model.eval(), sample_outputs(model, images))
        except Exception as error:  # Whatever fails here, the checkpoint must still be saved.
            runner.logger.warning(f"This checkpoint will have no `unknown` map: {error!r}")
        finally:
            for module, training in modes.items():
                module.training = training
        for scorer in (model.unknown_scorer, model.familiarity_scorer):
            saved = scorer.state_dict(prefix=f"scorers.{type(scorer).__name__}.")
            checkpoint["state_dict"].update({name: values.cpu() for name, values in saved.items()})
            scorer.reset()
