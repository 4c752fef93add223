"""What the values in a config's mask files mean."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mmengine import Config
from mmseg.datasets import CityscapesDataset
from mmseg.registry import DATASETS

from mmseg_vbll.compat.configs import metrics_of
from mmseg_vbll.datasets import ExportDataset, FolderSegDataset
from mmseg_vbll.datasets.provenance import check_config
from mmseg_vbll.datasets.settings import MaskNaming, check_mask_options, is_mask_step
from mmseg_vbll.datasets.validation import stock_encoding
from mmseg_vbll.errors import CheckpointError, ConfigError
from mmseg_vbll.inference.class_names import first_dataset
from mmseg_vbll.labels import MaskSpec


def mask_spec_of(cfg: Config, dataset_meta: Mapping[str, Any], meta: Mapping[str, Any]) -> MaskSpec:
    """The masks of a config's test dataset, whose files need not exist, or class indices if it has none.

    `dataset_meta` has the model's classes, and `meta` is its checkpoint's.
    """
    spec, settings = MaskSpec.of_indices(dataset_meta), first_dataset(cfg)
    if not settings:
        return spec
    dataset = DATASETS.build(settings | dict(lazy_init=True, pipeline=[]))
    endings = getattr(dataset, "img_suffix", ""), getattr(dataset, "seg_map_suffix", "")
    spec = replace(spec, endings=endings, folders=MaskNaming.of(cfg).folders)
    if any(metric.get("anomaly_masks") for metric in metrics_of(cfg, "test")):
        return replace(spec, anomalies=True)
    if len(dataset.metainfo["classes"]) != len(spec.classes):
        raise ConfigError(f"The dataset of {cfg.filename} has other classes than the model. Set its metainfo.")
    steps = list(filter(is_mask_step, settings.get("pipeline") or ()))
    check_mask_options(steps, dataset.reduce_zero_label)
    if custom := [step["type"] for step in steps if not str(step["type"]).endswith("LoadAnnotations")]:
        raise ConfigError(f"{cfg.filename} loads masks with {custom[0]}. Use LoadAnnotations, or `test`.")
    if isinstance(dataset, FolderSegDataset):
        dataset_spec = dataset.spec
        background = dataset_meta.get("background", dataset_spec.background)
        spec = replace(
            spec,
            background=background,
            orientation=dataset_spec.orientation,
            export_names=dataset_spec.export_names,
        )
        encoding = dataset_spec.encoding
    else:
        spec = replace(spec, cityscapes=type(dataset) is CityscapesDataset and "labelTrainIds" in endings[1])
        encoding = stock_encoding(dataset)
    spec = replace(spec, encoding=replace(encoding, palette=spec.encoding.palette))
    if not (isinstance(dataset, ExportDataset) and dataset.by_name):
        check_config(meta, cfg, "The checkpoint", encoding=encoding)
        return spec
    try:
        # Plain masks are read as class indices, which those of the export need not have been.
        check_config(meta if dataset.format in ("voc", "roboflow") else {}, cfg, "", encoding=encoding)
    except CheckpointError:
        spec = replace(spec, doubts=["The model learned from an export whose values are not its class indices."])
    return replace(spec, void_names=[value for value in dataset.void if isinstance(value, str)])


def stored_mask_spec(
    cfg: Config, dataset_meta: Mapping[str, Any], meta: Mapping[str, Any]
) -> dict[str, Any] | None:
    """The entry `masks` of run.json."""
    try:
        return mask_spec_of(cfg, dataset_meta, meta).as_stored()
    except CheckpointError:
        raise
    except Exception:  # A user's dataset class can fail in any way, and predicting does not need it.
        return None
