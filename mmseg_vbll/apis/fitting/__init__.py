"""Give a trained stock model a Bayesian last layer, without training its features again."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from mmseg_vbll.apis.fitting.bayesian_config import bayesian_config, bayesian_weights, threshold_logit
from mmseg_vbll.apis.fitting.labelled_images import LabelledImages
from mmseg_vbll.apis.fitting.pixel_sample import sample_pixels
from mmseg_vbll.apis.fitting.size_search import Scores, fit_at_best_size
from mmseg_vbll.errors import CheckpointError, ConfigError
from mmseg_vbll.loading.model_folder import ModelFolder
from mmseg_vbll.loading.reading import build_model, choose_device, read_checkpoint, read_config
from mmseg_vbll.models import UncertaintyEncoderDecoder
from mmseg_vbll.models.feature_sampling import NOVELTY_PIXELS
from mmseg_vbll.models.segmentors.checkpoint_checks import BAYESIAN_ENTRIES, check_can_predict, unfit_entries

# The features that are kept of each split: 512 and 256 MiB.
_TRAIN_VALUES, _VAL_VALUES = 2**27, 2**26


@dataclass(frozen=True)
class FitResult:
    """What `fit` wrote and chose.

    Attributes:
        config: the Bayesian model's config.
        checkpoint: its weights.
        effective_pixels: |D| for each training image.
        scale_only: whether the mean is just a multiple of the stock last layer.
        split: 'val', or 'train' if the config has no validation images.
        before: the stock model's scores on a sample of that split's pixels.
        after: the Bayesian model's, on the same sample.
    """

    config: Path
    checkpoint: Path
    effective_pixels: int
    scale_only: bool
    split: str
    before: Scores
    after: Scores


def _load_stock_weights(model: UncertaintyEncoderDecoder, state: dict[str, torch.Tensor], source: str) -> None:
    if any(name.startswith(BAYESIAN_ENTRIES) for name in state):
        raise CheckpointError(f"{source} is Bayesian already. Give the checkpoint of a stock model.")
    own = model.state_dict()
    check_can_predict(
        [name for name in unfit_entries(own, state) if not name.startswith(BAYESIAN_ENTRIES)], source
    )
    fitting = {name: values for name, values in state.items() if name in own and own[name].shape == values.shape}
    model.load_state_dict(own | fitting)


def _class_names(images: LabelledImages, classes: int, source: str) -> dict[str, Any]:
    names = images.metainfo.get("classes") or ()
    if len(names) != classes:
        raise ConfigError(
            f"The dataset of {source} has {len(names)} classes and its model {classes}. "
            "Set the dataset's metainfo to the model's classes."
        )
    return dict(
        classes=list(names), palette=[[int(value) for value in colour] for colour in images.metainfo["palette"]]
    )


def fit(
    config: str | Path,
    checkpoint: str | Path,
    out_dir: str | Path,
    *,
    variant: str = "het-vbll",
    marginal: bool = False,
    keep_labels: bool = False,
    device: str | None = None,
    overwrite: bool = False,
) -> FitResult:
    """Leave `config.py` and `model.pth` in `out_dir`.

    Args:
        config: a stock config, whose training and validation images are at hand.
        checkpoint: its trained weights.
        out_dir: where to write.
        variant: 'vbll', 't-vbll' or 'het-vbll'.
        marginal: use the marginal bound, with which Σ learns where labels are noisy.
        keep_labels: predict the labels that the stock model does.
        device: by default a GPU, if there is one.
        overwrite: replace an earlier fit in `out_dir`.
    """
    folder = ModelFolder(out_dir, "fit", overwrite)
    stock = read_config(config)
    cfg = bayesian_config(stock, variant, marginal)
    cfg.model.keep_labels = keep_labels
    model = build_model(cfg)
    state = bayesian_weights(read_checkpoint(checkpoint)["state_dict"], stock.model.decode_head, model.decode_head)
    _load_stock_weights(model, state, str(checkpoint))
    head = model.to(choose_device(device)).decode_head

    if not cfg.get("train_dataloader"):
        raise ConfigError(
            f"{config} has no train_dataloader. Add one, with the images that the model learned from."
        )
    train_images = LabelledImages(cfg, "train")
    val_images = LabelledImages(cfg, "val") if cfg.get("val_dataloader") else None
    meta = dict(dataset_meta=_class_names(train_images, head.num_classes, str(config)))
    Path(out_dir).mkdir(parents=True, exist_ok=True)
    val = None
    if val_images is not None:
        with tqdm(val_images, "Reading val", unit="image") as images:
            val, _ = sample_pixels(model, images, _VAL_VALUES // head.channels)
    with tqdm(train_images, "Reading train", unit="image") as images:
        train, novelty = sample_pixels(model, images, _TRAIN_VALUES // head.channels, NOVELTY_PIXELS)

    choice = fit_at_best_size(model, train, val, train_images.total, threshold_logit(stock.model.decode_head))
    head.fit_novelty(novelty.features, novelty.weights)
    cfg.model.decode_head.effective_pixels = choice.effective_pixels
    folder.save(cfg, dict(meta=meta, state_dict=model.cpu().state_dict()))
    split = "train" if val is None else "val"
    return FitResult(
        folder.config,
        folder.checkpoint,
        choice.effective_pixels,
        choice.scale_only,
        split,
        choice.before,
        choice.after,
    )
