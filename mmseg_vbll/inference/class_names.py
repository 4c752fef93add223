"""Class names and colours, from a checkpoint's meta and a config."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmengine import Config
from mmseg.registry import DATASETS
from mmseg.utils import get_classes, get_palette

from mmseg_vbll.datasets.provenance import check_class_order
from mmseg_vbll.datasets.public import distinct_colours
from mmseg_vbll.datasets.settings import plain_datasets
from mmseg_vbll.errors import CheckpointError


def first_dataset(cfg: Config) -> dict[str, Any]:
    """The settings of the config's test dataset, or else its validation or training one. Empty for none."""
    loaders = (cfg.get(f"{split}_dataloader") or {} for split in ("test", "val", "train"))
    return next((plain_datasets(loader["dataset"])[0] for loader in loaders if loader.get("dataset")), {})


def default_palette(classes: Sequence[str]) -> list[list[int]]:
    """The usual colours of Cityscapes' or ADE20K's classes, and distinct hues for any others."""
    for dataset in ("cityscapes", "ade"):
        if [name.strip() for name in get_classes(dataset)] == [name.strip() for name in classes]:
            return get_palette(dataset)
    return distinct_colours(len(classes))


def plain_meta(metainfo: Mapping[str, Any]) -> dict[str, Any]:
    """What a checkpoint stores of a dataset's `metainfo`, as plain data."""
    palette = [[int(value) for value in colour] for colour in metainfo["palette"]]
    background = {key: metainfo[key] for key in metainfo.keys() & {"background"}}
    return dict(classes=list(metainfo["classes"]), palette=palette, **background)


def _missing_meta(cfg: Config, count: int) -> dict[str, Any]:
    """For a checkpoint without names: those of the config's dataset, or else numbers."""
    dataset = first_dataset(cfg)
    stock = getattr(DATASETS.get(dataset["type"]), "METAINFO", {}) if dataset else {}
    named = {**stock, **(dataset.get("metainfo") or {})}
    if len(named.get("classes") or ()) == count:
        return named
    return dict(classes=[f"class_{index}" for index in range(count)])


def dataset_meta_of(cfg: Config, meta: Mapping[str, Any], count: int, source: object) -> dict[str, Any]:
    """The `classes`, `palette` and any `background` of a model whose checkpoint `source` has this `meta`."""
    saved = meta.get("dataset_meta") or {}
    dataset_meta = dict(saved if saved.get("classes") else _missing_meta(cfg, count))
    if len(dataset_meta["classes"]) != count:
        raise CheckpointError(
            f"{source} names {len(dataset_meta['classes'])} classes, but its head has {count}. "
            "Train with num_classes equal to the number of the dataset's classes."
        )
    named = first_dataset(cfg).get("metainfo") or {}
    check_class_order(meta, named.get("classes", ()), source)
    # Classes may be renamed and recoloured after training.
    dataset_meta |= {key: named[key] for key in ("classes", "palette") if len(named.get(key, ())) == count}
    dataset_meta |= {key: named[key] for key in named.keys() & {"background"}}
    if len(dataset_meta.get("palette") or ()) < count:
        dataset_meta["palette"] = default_palette(dataset_meta["classes"])
    return dataset_meta
