"""What the values in a config's mask files mean."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from mmengine import Config
from mmseg.datasets import CityscapesDataset
from mmseg.registry import DATASETS

from mmseg_vbll.compat.configs import metrics_of
from mmseg_vbll.datasets import CityscapesLabelIdsDataset, ExportDataset, FolderSegDataset
from mmseg_vbll.datasets.settings import check_mask_options, is_mask_step
from mmseg_vbll.datasets.stock import stock_encoding
from mmseg_vbll.errors import ConfigError
from mmseg_vbll.files.masks import REST, MaskEncoding
from mmseg_vbll.loading.class_names import first_dataset


@dataclass(frozen=True)
class MaskFormat:
    """The masks of a config's test dataset, or plain class indices if it has no dataset.

    Attributes:
        encoding: the label of each value.
        orientation: FolderSegDataset's `mask_orientation`.
        endings: what the names of images and of masks end in.
        cityscapes: whether the dataset is Cityscapes, whose download holds raw ids.
        export_names: each class's name in the export, if the dataset reads one by name.
        void_names: that export's classes that are void.
        anomalies: whether the config's metric takes masks of 0 for known and 1 for unknown.
    """

    encoding: MaskEncoding
    orientation: str | None = None
    endings: tuple[str, str] = ("", "")
    cityscapes: bool = False
    export_names: list[str] = field(default_factory=list)
    void_names: list[str] = field(default_factory=list)
    anomalies: bool = False

    @classmethod
    def indices(cls, classes: int) -> "MaskFormat":
        void = 255 if classes <= 255 else 65535
        return cls(MaskEncoding.of(range(classes), [void], (), void))

    @classmethod
    def from_config(cls, cfg: Config, classes: int) -> "MaskFormat":
        """The dataset's own files need not exist."""
        settings = first_dataset(cfg)
        if not settings:
            return cls.indices(classes)
        dataset = DATASETS.build(settings | dict(lazy_init=True, pipeline=[]))
        endings = getattr(dataset, "img_suffix", ""), getattr(dataset, "seg_map_suffix", "")
        if any(metric.get("anomaly_masks") for metric in metrics_of(cfg, "test")):
            return cls(MaskEncoding.of(range(classes), [255], (), 255), None, endings, anomalies=True)
        if len(dataset.metainfo["classes"]) != classes:
            raise ConfigError(f"The dataset of {cfg.filename} has other classes than the model. Set its metainfo.")
        steps = list(filter(is_mask_step, settings.get("pipeline") or ()))
        check_mask_options(steps, dataset.reduce_zero_label)
        if custom := [step["type"] for step in steps if not str(step["type"]).endswith("LoadAnnotations")]:
            raise ConfigError(f"{cfg.filename} loads masks with {custom[0]}. Use LoadAnnotations, or `test`.")
        if isinstance(dataset, ExportDataset):
            names = dataset.export_names, [value for value in dataset.void if isinstance(value, str)]
            return cls(dataset.load_mask.encoding, dataset.load_mask.orientation, endings, False, *names)
        if isinstance(dataset, FolderSegDataset):
            return cls(dataset.load_mask.encoding, dataset.load_mask.orientation, endings)
        cityscapes = type(dataset) is CityscapesDataset and "labelTrainIds" in endings[1]
        return cls(stock_encoding(dataset), None, endings, cityscapes)

    def class_values(self, classes: int) -> list[Any]:
        """Each class's value in the masks: all numbers, or all RGB colours."""
        labels = self.encoding.labels
        unlisted = next(value for value in (*range(255, -1, -1), 2**16 - 1) if value not in labels)
        first = {label: unlisted if value == REST else value for value, label in reversed(list(labels.items()))}
        values: list[Any] = [first.get(index, -1) for index in range(classes)]
        if self.cityscapes:
            return [CityscapesLabelIdsDataset.SETTINGS["mask_values"][train_id] for train_id in values]
        if self.encoding.by_colour:
            values = [np.broadcast_to(value, 3).tolist() for value in values]
        if np.min(values) < 0 or np.max(values) >= 2 ** (8 if self.encoding.by_colour else 16):
            raise ConfigError("A class has no mask value that a PNG can hold. Leave out --mask-values.")
        return values

    def fingerprint(self) -> str:
        """Stored runs were hashed with this text, so its form must not change."""
        own = self.encoding
        return (
            f"LoadMask(encoding=MaskEncoding(labels={own.labels}, by_colour={own.by_colour}, ignore_index="
            f"{own.ignore_index}, void_is_stated={own.void_is_stated}), orientation={self.orientation!r})"
        )
