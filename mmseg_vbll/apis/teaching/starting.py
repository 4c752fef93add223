"""Build the model that a teaching session starts from: a bare backbone, or a few-image model."""

import filecmp
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from mmseg_vbll.apis.initialisation.teaching_config import config_for_images, config_from_model
from mmseg_vbll.datasets.provenance import META_KEY, data_record
from mmseg_vbll.datasets.wrappers import copies_among
from mmseg_vbll.errors import ConfigError, DataError, format_list
from mmseg_vbll.fitting.initial_model import has_frozen_backbone
from mmseg_vbll.fitting.labelled_images import LabelledImages
from mmseg_vbll.inference.loading import build_model, choose_device, read_checkpoint, read_config
from mmseg_vbll.inference.model import LoadedModel
from mmseg_vbll.inference.model_folder import CHECKPOINT, CONFIG, ModelFolder
from mmseg_vbll.inference.options import PredictOptions
from mmseg_vbll.inference.pipeline import ImagePipeline
from mmseg_vbll.io.annotations.answers import Journal
from mmseg_vbll.log import logger

#: The subfolder with a copy of the model given as --from, so that the session outlasts changes to that.
START = "start"


def _same_weights(first: Path, second: Path) -> bool:
    ours, theirs = (read_checkpoint(folder / CHECKPOINT)["state_dict"] for folder in (first, second))
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


def adopt_model(source: Path, journal: Journal) -> None:
    """Copy a few-image model and its classes into the journal's folder, unless that has been done."""
    folder = journal.path.parent
    if not ((source / CONFIG).is_file() and (source / CHECKPOINT).is_file()):
        raise ConfigError(
            f"{source} has no {CONFIG} and {CHECKPOINT}. Give --from a folder from `fit` or `teach`."
        )
    if (folder / START / CHECKPOINT).exists():
        if not _same_weights(source, folder / START):
            raise ConfigError(f"{folder} started from another model than {source}. Choose another --out.")
        return
    if not has_frozen_backbone(cfg := read_config(source / CONFIG)):
        raise ConfigError(
            f"{source} is a trained network, and --from needs a few-image model. Make one with "
            "`mmseg-vbll init DATA --backbone dinov2-small` and `fit`."
        )
    model = LoadedModel.load(cfg, source / CHECKPOINT, "cpu")
    if model.pipeline.custom_loader or any(
        "Flip" in step["type"] or "Pad" in step["type"] for step in model.pipeline.steps
    ):
        raise ConfigError(
            f"{source / CONFIG} pads, flips or loads images in its own way, which `teach` cannot follow."
        )
    if cfg.model.test_cfg.get("mode") != "slide":
        raise ConfigError(f"{source / CONFIG} has no sliding windows. Put back the `test_cfg` that `init` wrote.")
    if journal.strokes or journal.classes != model.classes[: len(journal.classes)]:
        raise ConfigError(f"{folder} holds a session that started from no model. Choose another --out.")
    if len(model.classes) > 254:
        raise ConfigError(f"{source} has more than 254 classes, which is the most that `teach` takes.")
    for label, (name, colour) in enumerate(zip(model.classes, model.dataset_meta["palette"], strict=False)):
        journal.set_class(label, name, colour)
    with (copy := ModelFolder(folder / START, "teach")).claim(overwrite=True):
        copy.save(cfg, read_checkpoint(source / CHECKPOINT))


def without_held_out(files: Sequence[Path], folder: Path, source: Path | None) -> list[Path]:
    """Leave out the starting model's val and test images, so that they can still score it and its successors."""
    config, held = (source or folder / START) / CONFIG, []
    if not config.is_file():
        return list(files)
    cfg = read_config(config)
    for split in (split for split in ("val", "test") if cfg.get(f"{split}_dataloader")):
        # A model may have come without its data.
        with suppress(DataError):
            held += LabelledImages(cfg, split).paths
    copies = copies_among([file for file in files if file.is_file()], held)
    if len(copies) == len(files):
        raise DataError(f"These are all held-out images of {config.parent}, which score it. Teach it on others.")
    if copies:
        logger.info(f"Left out, since {config.parent} is scored on them: {format_list(sorted(copies))}.")
    return [file for file in files if file not in copies]


def load_adopted(folder: Path, images: Sequence[Path], device: str | None, flags: dict[str, Any]) -> LoadedModel:
    """The copy in `folder`, whose config also trains on the answers there. `flags` are `predict`'s."""
    if "backbone" in flags:
        raise ConfigError(f"{folder} starts from a model, which has its backbone. Leave out --backbone.")
    cfg = config_from_model(read_config(folder / START / CONFIG), folder)
    model = LoadedModel.load(cfg, folder / START / CHECKPOINT, device, PredictOptions(**flags))
    model.scaling.check(images)
    return model


def load_backbone(folder: Path, images: Sequence[Path], device: str | None, flags: dict[str, Any]) -> LoadedModel:
    """The model that `init` would choose for these images with these `flags`. Its head has learned nothing."""
    cfg = config_for_images(images, folder, **flags)
    network = build_model(cfg)
    network.backbone.init_weights()
    # The checkpoint will hold these weights.
    del cfg.model.backbone["source"]
    record = data_record(ImagePipeline(cfg).image_format, None, cfg, images)
    return LoadedModel(network.to(choose_device(device)), cfg, {META_KEY: record})


def check_same_images(journal: Journal, root: Path) -> None:
    """Refuse another folder than the journal's, unless it is the same one in a new place."""
    if journal.images in (None, root):
        return

    def is_lacking(name: str) -> bool:
        # Frames and tiles of other scenes often have the same names and sizes.
        old, new = (journal.images or root) / name, root / name
        return not new.is_file() or (old.is_file() and not filecmp.cmp(old, new))

    if lacking := list(filter(is_lacking, journal.by_image())):
        raise DataError(
            f"{journal.path.parent} holds answers on {journal.images}, and {root} lacks {format_list(lacking)}, "
            "or has other images by such names. Give the same images, or another --out. To teach its model on new "
            "images, add --from."
        )
