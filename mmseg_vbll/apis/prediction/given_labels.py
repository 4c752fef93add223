"""The masks of `predict --labels`: which is whose, how they are read, and the metrics on them."""

import math
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from mmengine import Config
from mmseg.registry import DATASETS
from mmseg.structures import SegDataSample

from mmseg_vbll.apis.prediction.mask_naming import MaskNaming
from mmseg_vbll.datasets import FolderSegDataset
from mmseg_vbll.datasets.checks import Split, build_split_report, refuse
from mmseg_vbll.datasets.provenance import label_changes
from mmseg_vbll.datasets.settings import plain_datasets
from mmseg_vbll.datasets.stock import stock_encoding
from mmseg_vbll.datasets.transforms import LoadMask
from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.evaluation import UncertaintyMetric
from mmseg_vbll.evaluation.tally import Tally
from mmseg_vbll.files.images import ValueRange
from mmseg_vbll.files.listing import Pair, Pairing, by_name, list_images, masks_of, without_extension
from mmseg_vbll.files.masks import MaskEncoding


def _config_dataset(cfg: Config) -> Any:
    """It says what the masks' values mean. Its own files need not be here."""
    for split in ("test", "val", "train"):
        if settings := (cfg.get(f"{split}_dataloader") or {}).get("dataset"):
            return DATASETS.build(plain_datasets(settings)[0] | dict(lazy_init=True, pipeline=[]))
    return None


class GivenLabels:
    """Masks are read as the config's own test masks are, or as class indices if it names no dataset."""

    def __init__(self, folder: Path, model: Any) -> None:
        cfg, classes, self._palette = model.cfg, model.dataset_meta["classes"], model.dataset_meta["palette"]
        self._folder, self._classes, dataset = folder, list(classes), _config_dataset(cfg)
        if dataset is not None and len(dataset.metainfo["classes"]) != len(classes):
            raise ConfigError(f"The dataset of {cfg.filename} has other classes than the model. Set its metainfo.")
        if isinstance(dataset, FolderSegDataset):
            self.load = dataset.load_mask
        elif dataset is not None:
            self.load = LoadMask(stock_encoding(dataset), None)
        else:
            void = 255 if len(classes) <= 255 else 65535
            self.load = LoadMask(MaskEncoding.of(range(len(classes)), [void], (), void), None)
        self._endings = [getattr(dataset, name, "") for name in ("img_suffix", "seg_map_suffix")]
        self._naming = MaskNaming.of(cfg)
        self.masks: dict[Path, Path] = {}
        for change in label_changes(model.checkpoint_meta, self.load.encoding):
            print(f"Warning: {change}", file=sys.stderr)

    def _pairs(self, names: Mapping[Path, str]) -> list[Pair]:
        """A mask's path below the folder is the end of its image's, and long enough to tell images apart."""
        files, images = list_images(self._folder)[0], {os.path.abspath(image) for image in names}
        files = [file for file in files if os.path.abspath(file) not in images]
        tagged, plain = (by_name(files, self._folder, ending) for ending in (self._endings[1], ""))
        ends, shared = defaultdict(list), Counter[str]()
        for image in names:
            parts = without_extension(Path(os.path.abspath(image)).as_posix()).split("/")
            ends[image] = ["/".join(parts[start:]) for start in range(1, len(parts))]
        for own in {tuple(own) for own in ends.values()}:
            shared.update(own)
        pairs = []
        for image, name in names.items():
            found = (
                masks_of(place.removesuffix(without_extension(self._endings[0])), image, tagged)
                or masks_of(place, image, plain)
                for end in ends[image]
                if shared[end] == 1 or end.count("/") == name.count("/")
                for place in (self._naming.as_mask(end), end)
            )
            pairs.append(Pair(name, image, next(filter(None, found), ())))
        return pairs

    def check(self, names: Mapping[Path, str], value_range: ValueRange) -> dict[Path, str]:
        """Fill `masks`, and return why each of the other images cannot be used."""
        pairs = self._pairs(names)
        if not any(pair.masks for pair in pairs):
            raise DataError(f"No file in {self._folder} is named like an input. Give each mask its image's name.")
        split = Split(
            "given",
            Pairing(pairs),
            self._classes,
            self.load.encoding,
            self.load.orientation,
            value_range,
            self._palette,
        )
        findings = split.survey.of_all(pairs, "Checking masks")
        for finding in findings:
            try:
                if finding.mask is not None:
                    split.labels_of(finding.mask)
            except DataError as error:
                finding.problems.append(str(error))
        usable = [finding for finding in findings if not finding.problems]
        report = build_split_report(split, usable)
        refuse(report.problems if usable else [problem for finding in findings for problem in finding.problems])
        for warning in report.warnings:
            print(f"Warning: {warning}", file=sys.stderr)
        print(f"Masks are paired as {usable[0].pair.image} is with {usable[0].pair.masks[0]}", file=sys.stderr)
        self.masks = {finding.pair.image: finding.pair.masks[0] for finding in usable}
        return {finding.pair.image: " ".join(finding.problems) for finding in findings if finding.problems}

    def loader_for(self, image: Path) -> Callable[[dict], dict]:
        return lambda loaded: self.load(loaded | dict(seg_map_path=self.masks[image]))

    def _metric(self) -> UncertaintyMetric:
        void = self.load.encoding.ignore_index
        unknown = {label for label in self.load.encoding.labels.values() if len(self._classes) <= label != void}
        metric = UncertaintyMetric(unknown_ids=sorted(unknown), ignore_index=void)
        metric.dataset_meta = dict(classes=self._classes)
        return metric

    def tally(self, sample: SegDataSample) -> Tally:
        metric = self._metric()
        metric._add(sample.to_dict())
        return metric._counter.tally()

    def metrics(self, tally: Tally) -> dict[str, Any]:
        """As UncertaintyMetric names them, with each class's IoU. One that is not defined is None."""
        predicted, correct, _ = tally["", "calibration"].sum(2)
        with np.errstate(invalid="ignore"):
            ious = 100 * correct / (predicted + tally["", "class areas"] - correct)
        scores = self._metric().compute_metrics([tally])
        scores |= {f"IoU.{name}": value for name, value in zip(self._classes, ious, strict=True)}
        return {name: float(value) if math.isfinite(value) else None for name, value in scores.items()}
