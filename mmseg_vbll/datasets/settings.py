"""Read the settings of datasets and pipelines in a config."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from mmengine import Config

from mmseg_vbll.errors import ConfigError


def plain_datasets(dataset: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return copies of the settings of the datasets inside any nesting of wrappers."""
    inner = [dataset["dataset"]] if "dataset" in dataset else dataset.get("datasets")
    return [part for child in inner for part in plain_datasets(child)] if inner else [copy.deepcopy(dict(dataset))]


def is_mask_step(step: Mapping[str, Any]) -> bool:
    return "Annotation" in str(step["type"])


def check_mask_options(steps: Sequence[Any], reduce_zero_label: bool) -> None:
    """We read masks in place of LoadAnnotations, so an option that would change the labels must be refused."""
    for step in steps:
        if isinstance(step, Mapping) and step.get("reduce_zero_label") not in (None, reduce_zero_label):
            raise ConfigError(
                f"LoadAnnotations has reduce_zero_label={step['reduce_zero_label']}, but its dataset has not. "
                "Set it on the dataset."
            )


def testing_steps(cfg: Config, splits: Sequence[str] = ("test", "val")) -> list[dict[str, Any]]:
    """Return the pipeline of the first of `splits` that the config has."""
    for split in splits:
        dataset = (cfg.get(f"{split}_dataloader") or {}).get("dataset")
        if dataset and (steps := plain_datasets(dataset)[0].get("pipeline")):
            return list(steps)
    if not cfg.get("test_pipeline"):
        raise ConfigError(f"{cfg.filename} does not say how to load an image. Add a `test_pipeline`.")
    return list(cfg.test_pipeline)
