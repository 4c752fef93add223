"""Read the settings of datasets and pipelines in a config, without building them."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmcv.transforms import LoadAnnotations
from mmengine import Config
from mmseg.registry import TRANSFORMS

from mmseg_vbll.compat.configs import registered_class, type_name
from mmseg_vbll.errors import ConfigError
from mmseg_vbll.io.annotations import is_annotation_mask
from mmseg_vbll.io.listing import without_extension


def plain_datasets(dataset: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return copies of the settings of the datasets inside any nesting of wrappers."""
    inner = [dataset["dataset"]] if "dataset" in dataset else dataset.get("datasets")
    return [part for child in inner for part in plain_datasets(child)] if inner else [copy.deepcopy(dict(dataset))]


def split_dataset(cfg: Mapping[str, Any], split: str) -> dict[str, Any] | None:
    """Return the dataset settings of 'train', 'val' or 'test', if the config has that split."""
    return (cfg.get(f"{split}_dataloader") or {}).get("dataset")


def is_mask_step(step: Mapping[str, Any]) -> bool:
    """Return whether a pipeline step loads masks."""
    # mmseg's loaders of depth and of volumes share no base class with LoadAnnotations, only the word.
    return "Annotation" in type_name(step) or issubclass(registered_class(step, TRANSFORMS), LoadAnnotations)


def check_mask_options(steps: Sequence[Any], reduce_zero_label: bool) -> None:
    """Refuse an option of LoadAnnotations that would change the labels, since we read masks in its place."""
    for step in steps:
        if isinstance(step, Mapping) and step.get("reduce_zero_label") not in (None, reduce_zero_label):
            raise ConfigError(
                f"LoadAnnotations has reduce_zero_label={step['reduce_zero_label']}, but its dataset has not. "
                "Set it on the dataset."
            )


def testing_steps(cfg: Config, splits: Sequence[str] = ("test", "val")) -> list[dict[str, Any]]:
    """Return the pipeline of the first of `splits` that the config has."""
    for split in splits:
        dataset = split_dataset(cfg, split)
        if dataset and (steps := plain_datasets(dataset)[0].get("pipeline")):
            return list(steps)
    if not cfg.get("test_pipeline"):
        raise ConfigError(f"{cfg.filename} does not say how to load an image. Add a `test_pipeline`.")
    return list(cfg.test_pipeline)


@dataclass(frozen=True)
class MaskNaming:
    """How a config's datasets tell masks from images.

    Attributes:
        folders: for the name of an image folder, that of its sibling mask folder.
        ending: the suffix of the names of masks that lie among the images, if any do.
    """

    folders: dict[str, str]
    ending: str

    @classmethod
    def of(cls, cfg: Config) -> "MaskNaming":
        folders: dict[str, str] = {}
        ending = ""
        splits = filter(None, (split_dataset(cfg, split) for split in ("train", "val", "test")))
        for dataset in (dataset for split in splits for dataset in plain_datasets(split)):
            prefix = dataset.get("data_prefix", {})
            images, masks = Path(prefix.get("img_path") or ""), Path(prefix.get("seg_map_path") or "")
            names = zip(images.parts, masks.parts, strict=False)
            folders |= {image_name: mask_name for image_name, mask_name in names if image_name != mask_name}
            if images == masks and dataset.get("seg_map_suffix") != dataset.get("img_suffix"):
                ending = without_extension(dataset.get("seg_map_suffix") or "")
        return cls(folders, ending)

    def is_mask(self, file: Path, root: Path) -> bool:
        """Return whether a file that was found under `root` is a mask."""
        if is_annotation_mask(file, root) or (self.ending and without_extension(file.name).endswith(self.ending)):
            return True
        between = (folder for folder in file.parents if root in folder.parents)
        return any(
            folder.name == masks and (folder.parent / images).is_dir()
            for folder in between
            for images, masks in self.folders.items()
        )
