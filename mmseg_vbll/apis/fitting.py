"""Give a model calibrated uncertainty maps, without training its backbone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from mmengine import Config
from mmengine.dataset import pseudo_collate

from mmseg_vbll.apis.initialisation.sources import as_paths
from mmseg_vbll.apis.rounds import Round, next_round
from mmseg_vbll.datasets.object_shapes import cleaning_of_config
from mmseg_vbll.datasets.provenance import META_KEY, check_class_order, check_config, data_record
from mmseg_vbll.datasets.validation import check_datasets, describe_dataset
from mmseg_vbll.engine import add_training_hooks
from mmseg_vbll.errors import ConfigError
from mmseg_vbll.fitting.bayesian_config import threshold_logit
from mmseg_vbll.fitting.comparison import Comparison, compare, score_whole_masks
from mmseg_vbll.fitting.forecast import Forecast, forecast
from mmseg_vbll.fitting.frozen_network import MAX_IMAGES, fit_frozen_network, sample_inputs
from mmseg_vbll.fitting.held_out import calibrate_unknown, reset_unknown, sample_outputs
from mmseg_vbll.fitting.initial_model import FitOptions, InitialModel, load_initial_model
from mmseg_vbll.fitting.labelled_images import LabelledImages, val_has_classes
from mmseg_vbll.fitting.model_selection import Scores, Selection
from mmseg_vbll.fitting.second_opinion import add_second_opinion, choose_weight, second_opinion_settings
from mmseg_vbll.fitting.trained_network import fit_trained_network
from mmseg_vbll.fitting.width import set_width_by_gap, set_width_by_refits
from mmseg_vbll.inference.class_names import plain_meta
from mmseg_vbll.inference.loading import choose_device, read_config
from mmseg_vbll.inference.model_folder import ModelFolder, model_files, written_by
from mmseg_vbll.inference.pipeline import ImagePipeline
from mmseg_vbll.log import progress_bar
from mmseg_vbll.models import FrozenDinov2, SecondOpinionEncoderDecoder, UncertaintyEncoderDecoder, VBLLDetailHead
from mmseg_vbll.models.backbones.dinov2 import DEFAULT_SOURCE
from mmseg_vbll.objects.settings import OBJECTS_KEY, learn_cleaning

# The most images that the second opinion's weight, the scale of `unknown` and the width are set on.
_HELD_OUT_IMAGES = 128
_PREDICTED_IMAGES = 8


@dataclass(frozen=True)
class FitResult:
    """What `fit` wrote and chose.

    Attributes:
        config: the Bayesian model's config.
        checkpoint: its weights.
        effective_pixels: |D| for each training image. A second opinion has its own.
        scale_only: whether its mean is just a multiple of the plain last layer.
        split: what chose the settings: 'val', 'cross-validation', or 'train' if no image is held out.
        before: the given model's scores on a sample of that split's pixels; with a second opinion, those of its
            Bayesian form. None if some of the masks are partial, since those cannot score a model.
        after: those of the written model, on the same sample. With partial masks, its scores on the whole
            held-out masks, or None if there are none. After `add`, both are the comparison's, if there is one.
        second_weight: the second opinion's weight in the mixture, if there is one.
        warnings: what to know of the result.
        was_bayesian: whether the checkpoint had a Bayesian last layer, which was kept.
        forecast: what more labels would buy. None with no held-out images, or only strokes.
        plot: the forecast's picture.
        comparison: after `add`, the given and the written model on the same held-out images, with whole masks.
            None if the given model has learned from all of those.
        sources: after `add`, a sentence on each source of labels and on the classes.
    """

    config: Path
    checkpoint: Path
    effective_pixels: int
    scale_only: bool
    split: str
    before: Scores | None
    after: Scores | None
    second_weight: float | None = None
    warnings: tuple[str, ...] = ()
    was_bayesian: bool = False
    forecast: Forecast | None = None
    plot: Path | None = None
    comparison: Comparison | None = None
    sources: dict[str, str] = field(default_factory=dict)


def _check_data(
    initial: InitialModel, checkpoint: str | Path | None, train: LabelledImages, val: LabelledImages | None
) -> tuple[dict[str, Any], list[str]]:
    """Check the data against the model and its checkpoint. Returns the new checkpoint's `meta`, and warnings."""
    cfg, saved_meta, metainfo = initial.cfg, initial.saved_meta, train.datasets[0].metainfo
    names, count = metainfo.get("classes") or (), initial.model.num_classes
    if len(names) != count:
        raise ConfigError(
            f"The dataset of {cfg.filename} has {len(names)} classes and its model {count}. "
            "Set the dataset's metainfo to the model's classes."
        )
    check_class_order(saved_meta, names, checkpoint)
    val_datasets, val_paths = ([], []) if val is None else (val.datasets, val.paths)
    warnings = check_datasets(cfg, dict(train=train.datasets, val=val_datasets))
    split = describe_dataset(cfg, "train", train.datasets[0])
    encoding = split.encoding if split else None
    image_format = (split.image_format if split else None) or ImagePipeline(cfg).image_format
    if checkpoint is not None:
        check_config(saved_meta, cfg, checkpoint, image_format, encoding, images=train.paths + val_paths)
    # The checkpoint's background class stays, unless the dataset names its own.
    dataset_meta = plain_meta({**(saved_meta.get("dataset_meta") or {}), **metainfo})
    record = data_record(image_format, encoding, cfg, train.paths, val_paths)
    return {"dataset_meta": dataset_meta, META_KEY: record}, warnings


def _record(initial: InitialModel, selection: Selection) -> Selection:
    """Write the selected settings into the config."""
    initial.cfg.model.decode_head.effective_pixels = selection.effective_pixels
    if selection.fallback_scale is not None:
        initial.cfg.model.keep_labels = initial.model.keep_labels = True
    return selection


def _compared(previous: Round, held_out: LabelledImages, device: torch.device) -> Comparison | None:
    if not (images := held_out.without(previous.learned).with_whole_masks()):
        return None
    names = previous.data.metainfo["classes"]
    return compare(previous.earlier.to(device), previous.initial.model, images, names)


@torch.no_grad()
def _object_cleaning(cfg: Config, model: UncertaintyEncoderDecoder, train: LabelledImages) -> dict[str, Any]:
    """Learn it from the whole masks or, with none, from what the model makes of its labelled images."""
    if (learned := cleaning_of_config(cfg, model.num_classes))["classes"] or not train.has_partial_masks():
        return learned
    samples = (model.test_step(pseudo_collate([packed]))[0] for packed in train.subset(_PREDICTED_IMAGES))
    return learn_cleaning(
        (s.pred_sem_seg.data[0].cpu().numpy() for s in samples), model.num_classes, predicted=True
    )


def _fit(
    initial: InitialModel,
    checkpoint: str | Path | None,
    options: FitOptions,
    folder: ModelFolder,
    device: torch.device,
    previous: Round | None = None,
) -> FitResult:
    """Do the work of `fit`, in a locked folder. With no `checkpoint`, the decoder is fitted too."""
    cfg, model = initial.cfg, initial.model.to(device)
    train = LabelledImages(cfg, "train")
    val = LabelledImages(cfg, "val", train.paths) if cfg.get("val_dataloader") and val_has_classes(cfg) else None
    meta, warnings = _check_data(initial, checkpoint, train, val)
    # Ahead of the long work, since this may refuse the config.
    second_settings = second_opinion_settings(cfg, model, train, options) if options.second_opinion else None

    frozen_train, held_out = (train, val) if val else train.split_last_fifth()
    held_out, train_pixels = held_out.subset(_HELD_OUT_IMAGES), None
    is_frozen = isinstance(model.backbone, FrozenDinov2) and isinstance(model.decode_head, VBLLDetailHead)
    split = "cross-validation" if checkpoint is None else "val" if val else "train"
    selection: Selection | None = None
    if initial.stock_head is not None:
        selection = _record(initial, fit_trained_network(model, train, val, threshold_logit(initial.stock_head)))
    elif checkpoint is None:
        selection, train_pixels = fit_frozen_network(model, model, frozen_train)
        _record(initial, selection)
    pooled = None
    if second_settings:
        model = pooled = add_second_opinion(cfg, model, second_settings, frozen_train, options.keep_labels)

    with progress_bar(held_out, "Calibrating", unit="image") as images:
        sample = sample_outputs(model, images)
    if pooled:
        before, after = choose_weight(cfg, pooled, sample, search=bool(val))
    elif selection:
        before, after = selection.before, selection.after
    else:
        before = after = sample.score(sample.predict(model))
    scores: Sequence[Scores | None] = before, after
    whole, comparison = (sample.labels < model.num_classes) & ~sample.sparse, None
    if previous:
        comparison = _compared(previous, held_out, device)
        scores = (
            (comparison.before, comparison.after) if comparison else (None, score_whole_masks(model, held_out))
        )
        warnings[:0] = previous.data.warnings
    elif (val if val and split == "val" else train).has_partial_masks():
        scores = None, score_whole_masks(model, held_out) if val or is_frozen else None
    outlook = None
    model.width.reset()
    # A frozen model with no validation images has never learned from the last fifth.
    if val or is_frozen:
        calibrate_unknown(model, sample)
        if is_frozen and not isinstance(model, SecondOpinionEncoderDecoder):
            set_width_by_refits(model, train_pixels or sample_inputs(model, frozen_train), sample)
        else:
            with progress_bar(
                train.subset(_HELD_OUT_IMAGES), "Measuring the fit to train", unit="image"
            ) as images:
                set_width_by_gap(model, images, sample)
        if model.has_width and whole.any():
            most_images = MAX_IMAGES if is_frozen else math.inf
            outlook = forecast(model, sample, meta["dataset_meta"]["classes"], frozen_train.total, most_images)
        elif not model.width.is_ready(None):
            warnings.append("The epistemic map stays raw. Its size needs whole masks in both splits: add some.")
    else:
        # A trained network has learned every training image, so none of them can be held out afterwards.
        reset_unknown(model)
        warnings.append(
            f"The model has no `unknown` map and no `unfamiliar` score, and its epistemic map is raw, since "
            f"{cfg.filename} has no validation images besides its training images. Add some to val_dataloader, "
            "and fit again."
        )

    meta[OBJECTS_KEY] = _object_cleaning(cfg, model, train)
    add_training_hooks(cfg)
    folder.save(
        cfg, dict(meta=meta, state_dict=model.cpu().state_dict()), plot=outlook.plot() if outlook else None
    )
    return FitResult(
        config=folder.config,
        checkpoint=folder.checkpoint,
        effective_pixels=selection.effective_pixels if selection else round(model.decode_head.effective_pixels),
        scale_only=selection is not None and selection.scale_only,
        split=split,
        before=scores[0],
        after=scores[1],
        second_weight=pooled.second_weight if pooled else None,
        warnings=tuple(warnings),
        was_bayesian=selection is None,
        forecast=outlook,
        plot=folder.plot if outlook else None,
        comparison=comparison,
        sources=previous.data.summary if previous else {},
    )


def fit(
    config: str | Path,
    checkpoint: str | Path | None,
    out_dir: str | Path,
    *,
    variant: str = "het-vbll",
    marginal: bool = False,
    keep_labels: bool = False,
    device: str | None = None,
    overwrite: bool = False,
    second_opinion: str | Path | bool = False,
    add: str | Path | Sequence[str | Path] = (),
    confirm: bool = False,
) -> FitResult:
    """Fit the model's last layer and scorers, and write `config.py` and `model.pth` to `out_dir`.

    Args:
        config: a stock or Bayesian config, whose training and validation images are at hand, or a model's folder.
        checkpoint: its trained weights, or None if its backbone is FrozenDinov2.
        out_dir: where to write.
        variant: 'vbll', 't-vbll' or 'het-vbll', for the last layers that this adds.
        marginal: give a stock model the marginal bound, with which Σ learns where labels are noisy.
        keep_labels: predict the labels that the given model does.
        device: by default a GPU, if there is one.
        overwrite: replace an earlier fit in `out_dir`.
        second_opinion: add a frozen DINOv2: its Hugging Face name, its folder, or True for the small one.
        add: more labels, of any kinds that `init` reads, for a model on a frozen backbone. It is fitted again.
        confirm: the drafts among them that are unchanged are right.
    """
    if second_opinion is True:
        second_opinion = DEFAULT_SOURCE
    options = FitOptions(variant, marginal, keep_labels, str(second_opinion) if second_opinion else None)
    folder, torch_device = ModelFolder(out_dir, "fit"), choose_device(device)
    with folder.claim(overwrite), torch.random.fork_rng([torch_device] if torch_device.type == "cuda" else []):
        torch.manual_seed(0)
        config, checkpoint = model_files(config, checkpoint)
        if not add and written_by(config) == "teach" and not read_config(config).get("val_dataloader"):
            raise ConfigError(
                f"The model in {config.parent} has learned from all its images, so none is left to calibrate it "
                "on. It can predict as it is. To fit it again with whole masks, add --add LABELS."
            )
        if not add:
            return _fit(load_initial_model(config, checkpoint, options), checkpoint, options, folder, torch_device)
        previous = next_round(config, checkpoint, as_paths(add, "--add"), options, confirm)
        return _fit(previous.initial, None, options, folder, torch_device, previous)
