"""Adapt the config of `convert --data`, whose datasets and schedule the converted model takes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mmengine import Config
from mmengine.registry import init_default_scope
from mmseg.registry import DATASETS

from mmseg_vbll.datasets.settings import is_mask_step, plain_datasets
from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.inference.class_names import plain_meta

_SPLITS = ("train", "val", "test")


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def dataset_classes(cfg: Config) -> dict[str, Any]:
    """Return the `classes`, the `palette` and any `background` of a config's training set."""
    if not cfg.get("train_dataloader"):
        raise ConfigError(f"{cfg.filename} has no train_dataloader. Give a config that `mmseg-vbll train` takes.")
    init_default_scope(cfg.get("default_scope") or "mmseg")
    try:
        metainfo = DATASETS.build(plain_datasets(cfg.train_dataloader.dataset)[0] | dict(lazy_init=True)).metainfo
    except FileNotFoundError as error:
        raise DataError(f"{error.filename} does not exist. Correct the dataset in {cfg.filename}.") from error
    if not metainfo.get("classes"):
        raise ConfigError(f"The dataset of {cfg.filename} names no classes. Give it metainfo=dict(classes=[…]).")
    return plain_meta(metainfo)


def check_same_classes(model_classes: Sequence[str], data_classes: Sequence[str], source: str, data: str) -> None:
    """Compare names, ignoring case and punctuation. transformers' placeholders, such as LABEL_3, match any."""
    advice = "For other classes, convert without --data and give the result to `mmseg-vbll init --backbone`."
    if len(model_classes) != len(data_classes):
        raise ConfigError(
            f"{source} has {len(model_classes)} classes, and the dataset of {data} has {len(data_classes)}. "
            f"{advice}"
        )
    for index, (model_name, data_name) in enumerate(zip(model_classes, data_classes, strict=True)):
        if _letters(model_name) != _letters(data_name) and not re.fullmatch(r"label\d+", _letters(model_name)):
            raise ConfigError(
                f"Class {index} is {model_name!r} in {source}, and {data_name!r} in the dataset of {data}. "
                f"If they are the same thing, give it one name in both. {advice}"
            )


def _datasets_with_pipelines(dataset: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if dataset.get("pipeline"):
        yield dataset
    for child in [dataset["dataset"]] if "dataset" in dataset else dataset.get("datasets", ()):
        yield from _datasets_with_pipelines(child)


def _changes_size(step: Any) -> bool:
    """Judge a step or a list of steps by name, since such transforms share no base class."""
    if isinstance(step, Mapping):
        return bool(re.search("Resize|Crop|Pad", str(step["type"]))) or _changes_size(step.get("transforms", ()))
    return any(map(_changes_size, step))


def _resized(steps: Sequence[dict[str, Any]], resize: dict[str, Any], masks_too: bool) -> list[dict[str, Any]]:
    kept = [step for step in steps if not _changes_size(step)]
    loaders = [index for index, step in enumerate(kept) if "Load" in str(step["type"]) or is_mask_step(step)]
    if not loaders:
        return kept
    # A test's masks keep their size, since predictions are brought back to it.
    place = 1 + (loaders[-1] if masks_too else loaders[0])
    return [*kept[:place], resize, *kept[place:]]


def replace_resizing(cfg: Config, resize: dict[str, Any]) -> None:
    """Replace every pipeline's resizing, cropping and padding with this one step."""
    for split in _SPLITS:
        for dataset in _datasets_with_pipelines((cfg.get(f"{split}_dataloader") or {}).get("dataset", {})):
            dataset["pipeline"] = _resized(dataset["pipeline"], resize, masks_too=split == "train")
        if cfg.get(f"{split}_pipeline"):
            cfg[f"{split}_pipeline"] = _resized(cfg[f"{split}_pipeline"], resize, masks_too=split == "train")
    # Its scales are relative to the files' size, not to the model's input size.
    cfg.pop("tta_pipeline", None)


def remove_model(cfg: Config) -> None:
    """Remove the model, its work folder, its TTA model and the map hook from the config."""
    for name in ("model", "work_dir", "data_preprocessor"):
        cfg.pop(name, None)
    hooks = cfg.get("default_hooks") or {}
    for name in [name for name, hook in hooks.items() if hook and hook.get("type") == "UncertaintyMapHook"]:
        del hooks[name]
    if cfg.get("custom_hooks"):
        cfg.custom_hooks = [hook for hook in cfg.custom_hooks if hook.get("type") != "UncertaintyMapHook"]
    cfg.tta_model, cfg.resume = dict(type="SegTTAModel"), False
