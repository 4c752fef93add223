"""Build the model that a teaching session starts from: a bare backbone, or a few-image model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from mmseg_vbll.apis.initialisation.teaching_config import config_for_images, config_from_model
from mmseg_vbll.datasets.provenance import META_KEY, data_record
from mmseg_vbll.errors import ConfigError, DataError, format_list
from mmseg_vbll.fitting.initial_model import has_frozen_backbone
from mmseg_vbll.inference.loading import build_model, choose_device, read_checkpoint, read_config
from mmseg_vbll.inference.model import LoadedModel
from mmseg_vbll.inference.model_folder import CHECKPOINT, CONFIG, ModelFolder
from mmseg_vbll.inference.options import PredictOptions
from mmseg_vbll.inference.pipeline import ImagePipeline
from mmseg_vbll.io.annotations.answers import Journal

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
    missing = [name for name in journal.by_image() if not (root / name).is_file()]
    if missing and journal.images != root:
        raise DataError(
            f"{journal.path.parent} holds answers on {journal.images}, and {root} lacks {format_list(missing)}. "
            "Give the same images, or another --out. To teach its model on new images, add --from."
        )
