"""Give a model calibrated uncertainty maps, without training its backbone."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from mmengine import Config

from mmseg_vbll.compat.configs import metrics_of
from mmseg_vbll.datasets.provenance import META_KEY, check_class_order, check_config, data_record
from mmseg_vbll.datasets.validation import check_datasets
from mmseg_vbll.engine import add_training_hooks
from mmseg_vbll.errors import ConfigError
from mmseg_vbll.fitting.bayesian_config import threshold_logit
from mmseg_vbll.fitting.feature_sampling import NOVELTY_PIXELS
from mmseg_vbll.fitting.first_network import FirstNetwork, load_first_network
from mmseg_vbll.fitting.frozen_network import fit_frozen_network
from mmseg_vbll.fitting.held_out import calibrate_unknown, sample_outputs
from mmseg_vbll.fitting.labelled_images import LabelledImages
from mmseg_vbll.fitting.pixel_sample import sample_pixels
from mmseg_vbll.fitting.second_opinion import choose_weight, second_opinion_settings
from mmseg_vbll.fitting.size_search import Choice, Scores, fit_at_best_size, score
from mmseg_vbll.inference.class_names import plain_meta
from mmseg_vbll.inference.model_folder import ModelFolder
from mmseg_vbll.inference.pipeline import ImagePipeline
from mmseg_vbll.inference.reading import build_model, choose_device
from mmseg_vbll.log import progress_bar
from mmseg_vbll.models import SecondOpinionEncoderDecoder, UncertaintyEncoderDecoder
from mmseg_vbll.models.backbones.published import DEFAULT_SOURCE

# The features that are kept of each split: 512 and 256 MiB.
_TRAIN_VALUES, _VAL_VALUES = 2**27, 2**26
# The most images that a frozen network learns from, and that the pooling weight and `unknown` are set on.
_FROZEN_IMAGES, _HELD_OUT_IMAGES = 512, 128


@dataclass(frozen=True)
class FitResult:
    """What `fit` wrote and chose.

    Attributes:
        config: the Bayesian model's config.
        checkpoint: its weights.
        effective_pixels: |D| for each training image, in the first network.
        scale_only: whether its mean is just a multiple of the plain last layer.
        split: what the scores are on: 'val', 'cross-validation', or 'train' if no image is held out.
        before: the scores on a sample of pixels of the plain last layer or, with a second opinion or a Bayesian
            checkpoint, of the first network. None if the masks hold only strokes, which cannot score a model.
        after: those of the written model, on the same sample, or None likewise.
        second_weight: the second opinion's weight in the mixture, if there is one.
        warnings: what to know of the result.
        was_bayesian: whether the checkpoint had a Bayesian last layer, which was kept.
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


def _dataset_meta(images: LabelledImages, first: FirstNetwork, source: object) -> dict[str, Any]:
    """The dataset's classes. The checkpoint's background stays, unless the dataset names its own."""
    names, count = images.metainfo.get("classes") or (), first.model.num_classes
    if len(names) != count:
        raise ConfigError(
            f"The dataset of {first.cfg.filename} has {len(names)} classes and its model {count}. "
            "Set the dataset's metainfo to the model's classes."
        )
    check_class_order(first.saved_meta, names, source)
    return plain_meta({**(first.saved_meta.get("dataset_meta") or {}), **images.metainfo})


def _fit_stock_head(
    first: FirstNetwork, train_images: LabelledImages, val_images: LabelledImages | None
) -> Choice:
    model, head, val = first.model, first.model.decode_head, None
    if val_images is not None:
        with progress_bar(val_images, "Reading val", unit="image") as images:
            val, _ = sample_pixels(model, images, _VAL_VALUES // head.channels)
    with progress_bar(train_images, "Reading train", unit="image") as images:
        train, novelty = sample_pixels(model, images, _TRAIN_VALUES // head.channels, NOVELTY_PIXELS)
    choice = fit_at_best_size(model, train, val, train_images.total, threshold_logit(first.stock_head))
    head.fit_novelty(novelty.features, novelty.weights)
    return choice


def _with_second_opinion(cfg: Config, first: UncertaintyEncoderDecoder) -> SecondOpinionEncoderDecoder:
    """Build the config's pooled model, with the weights of `first` and of the published frozen network."""
    model = build_model(copy.deepcopy(cfg))
    model.second_opinion.backbone.init_weights()
    model.load_state_dict(model.state_dict() | first.state_dict())
    del cfg.model.second_opinion.backbone["source"]
    return model.to(first.decode_head.conv_seg.weight.device)


def _splits(cfg: Config) -> tuple[LabelledImages, LabelledImages | None]:
    """The training images, and any validation images that are not among them."""
    # Such masks mark unknown objects, and have no class labels.
    anomaly_masks = any(metric.get("anomaly_masks") for metric in metrics_of(cfg, "val"))
    train = LabelledImages(cfg, "train")
    has_val = cfg.get("val_dataloader") and not anomaly_masks
    return train, LabelledImages(cfg, "val", train.paths) if has_val else None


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
) -> FitResult:
    """Leave `config.py` and `model.pth` in `out_dir`.

    Args:
        config: a stock or Bayesian config, whose training and validation images are at hand.
        checkpoint: its trained weights, or None if its backbone is FrozenDinov2.
        out_dir: where to write.
        variant: 'vbll', 't-vbll' or 'het-vbll', for the last layers that this adds.
        marginal: give a stock model the marginal bound, with which Σ learns where labels are noisy.
        keep_labels: predict the labels that the given model does.
        device: by default a GPU, if there is one.
        overwrite: replace an earlier fit in `out_dir`.
        second_opinion: add a frozen DINOv2: its Hugging Face name, its folder, or True for the small one.
    """
    folder, place = ModelFolder(out_dir, "fit"), choose_device(device)
    with folder.claim(overwrite), torch.random.fork_rng([place] if place.type == "cuda" else []):
        torch.manual_seed(0)
        first = load_first_network(config, checkpoint, variant, marginal, keep_labels, bool(second_opinion))
        cfg, model = first.cfg, first.model.to(place)
        train, val = _splits(cfg)
        meta = dict(dataset_meta=_dataset_meta(train, first, checkpoint))
        warnings = check_datasets(cfg, dict(train=train.datasets, val=[] if val is None else val.datasets))
        image_format = train.image_format or ImagePipeline(cfg).image_format
        others = [] if val is None else val.paths
        if checkpoint is not None:
            check_config(
                first.saved_meta, cfg, checkpoint, image_format, train.encoding, images=train.paths + others
            )
        meta[META_KEY] = data_record(image_format, train.encoding, cfg, train.paths, others)
        if second_opinion:
            source = DEFAULT_SOURCE if second_opinion is True else str(second_opinion)
            settings = second_opinion_settings(cfg, model, source, train, variant)

        split, choice, weight = "val" if val else "train", None, None
        learned, held_out = (train, val) if val else train.last_fifth_held_out()
        if first.stock_head is not None:
            choice = _fit_stock_head(first, train, val or None)
        elif checkpoint is None:
            choice = fit_frozen_network(model, model, learned.spread(_FROZEN_IMAGES), learned.total)
            split = "cross-validation"
        if choice is not None:
            cfg.model.decode_head.effective_pixels = choice.effective_pixels
            if choice.factor is not None:
                cfg.model.keep_labels = model.keep_labels = True
        if second_opinion:
            cfg.model.update(
                type="SecondOpinionEncoderDecoder", second_opinion=settings, keep_first_labels=keep_labels
            )
            model = _with_second_opinion(cfg, model)
            own = fit_frozen_network(model, model.second_opinion, learned.spread(_FROZEN_IMAGES), learned.total)
            cfg.model.second_opinion.decode_head.effective_pixels = own.effective_pixels

        with progress_bar(held_out.spread(_HELD_OUT_IMAGES), "Calibrating", unit="image") as images:
            sample = sample_outputs(model, images)
        if choice is None:
            same = score(*sample.labelled(model.pool(sample.outputs, model.estimator).log_probs))
            choice = Choice(round(model.decode_head.effective_pixels), False, same, same)
        scores: tuple[Scores | None, Scores | None] = choice.before, choice.after
        if second_opinion and isinstance(model, SecondOpinionEncoderDecoder):
            scores, weight = choose_weight(model, sample, search=bool(val)), model.second_weight
            cfg.model.update(second_weight=weight, keep_first_labels=model.keep_first_labels)
        if (held_out if split == "val" else train).are_sparse():
            scores = None, None
        if val or checkpoint is None:
            calibrate_unknown(model, sample)
        else:
            # A trained network has learned every training image, so none of them can be held out afterwards.
            model.unknown_scorer.reset()
            model.familiarity_scorer.reset()
            warnings.append(
                f"The model has no `unknown` map and no `unfamiliar` score, since {config} has no validation "
                "images besides its training images. For both, add some to val_dataloader and fit again."
            )
        add_training_hooks(cfg)
        folder.save(cfg, dict(meta=meta, state_dict=model.cpu().state_dict()))
    chosen = choice.effective_pixels, choice.scale_only, split, *scores
    was_bayesian = checkpoint is not None and first.stock_head is None
    return FitResult(folder.config, folder.checkpoint, *chosen, weight, tuple(warnings), was_bayesian)
