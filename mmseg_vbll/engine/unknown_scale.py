"""Give each checkpoint of a training run the scale of its `unknown` map, from validation images."""

from mmengine.hooks import EMAHook
from mmengine.model import is_model_wrapper
from mmengine.runner import Runner

from mmseg_vbll.compat.configs import metrics_of
from mmseg_vbll.errors import DataError
from mmseg_vbll.models import UncertaintyEncoderDecoder
from mmseg_vbll.models.segmentors.held_out import calibrate_unknown, sample_outputs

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


def add_unknown_scale(runner: Runner, checkpoint: dict) -> None:
    metrics = metrics_of(runner.cfg, "val")
    if not _segmentors(runner) or runner.val_loop is None or any(m.get("anomaly_masks") for m in metrics):
        return
    model, dataset = _segmentors(runner)[-1], runner.val_dataloader.dataset
    count, modes = min(len(dataset), _IMAGES), {module: module.training for module in model.modules()}
    images = [dataset[index * len(dataset) // count] for index in range(count)]
    if not all("gt_sem_seg" in image["data_samples"] for image in images):
        return
    for mask in (image["data_samples"].gt_sem_seg.data for image in images):
        for label in (label for metric in metrics for label in metric.get("unknown_ids", ())):
            mask[mask == label] = model.decode_head.ignore_index
    try:
        calibrate_unknown(model.eval(), sample_outputs(model, images))
    except DataError as error:
        # The checkpoint matters more than this map.
        runner.logger.warning(f"This checkpoint will have no `unknown` map: {error}")
    finally:
        for module, training in modes.items():
            module.training = training
    saved = model.unknown_scorer.state_dict(prefix="scorers.UnknownScorer.")
    checkpoint["state_dict"].update({name: values.cpu() for name, values in saved.items()})
    model.unknown_scorer.reset()
