"""The masks of `predict --labels`: pair them with the images, read and check them, and compute the metrics."""

import math
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from mmseg.structures import SegDataSample

from mmseg_vbll.apis.prediction.mask_naming import MaskNaming
from mmseg_vbll.datasets.checks import Split, build_split_report, refuse
from mmseg_vbll.datasets.provenance import label_changes
from mmseg_vbll.datasets.survey import Finding
from mmseg_vbll.datasets.transforms import void_no_data
from mmseg_vbll.errors import DataError
from mmseg_vbll.evaluation import UncertaintyMetric
from mmseg_vbll.evaluation.report import class_areas
from mmseg_vbll.evaluation.scores import class_iou
from mmseg_vbll.evaluation.tally import Tally
from mmseg_vbll.files.band_summary import summarise_bands
from mmseg_vbll.files.geotiff import check_same_grid
from mmseg_vbll.files.listing import Pairing, pair_by_path_ending
from mmseg_vbll.files.masks import check_same_size, read_mask
from mmseg_vbll.loading.data import InputImage
from mmseg_vbll.loading.model import LoadedModel


class GivenLabels:
    """The masks in `folder` for the images in `names`, read as the model's own test masks are.

    Attributes:
        pairs: each image's pair.
    """

    def __init__(self, folder: Path, names: Mapping[Path, str], model: LoadedModel) -> None:
        self._data, self._format = data, masks = model.data, model.masks
        for change in label_changes(model.meta, masks.encoding):
            print(f"Warning: {change}", file=sys.stderr)
        pairs = pair_by_path_ending(names, folder, *masks.endings, MaskNaming.of(model.cfg).as_mask)
        if not any(pair.masks for pair in pairs):
            raise DataError(f"No file in {folder} is named like an input. Give each mask its image's name.")
        self.pairs = {pair.image: pair for pair in pairs}
        self._split = Split(
            "given",
            Pairing(pairs),
            data.classes,
            masks.encoding,
            masks.orientation,
            data.image_format,
            data.palette,
        )
        void = masks.encoding.ignore_index
        unknown = {label for label in masks.encoding.labels.values() if len(data.classes) <= label != void}
        self._metric = UncertaintyMetric(unknown_ids=sorted(unknown), ignore_index=void)
        self._metric.dataset_meta = dict(classes=data.classes)
        self._findings: dict[Path, Finding] = {}
        self._read_early: dict[Path, InputImage | DataError] = {}

    def read(self, path: Path) -> InputImage:
        """The image with its mask. Raises DataError if either is unusable."""
        early = self._read_early.pop(path, None)
        if isinstance(early, DataError):
            raise early
        if early is not None:
            return early
        pair = self.pairs[path]
        if len(pair.masks) != 1:
            found = f"several masks: {', '.join(map(str, pair.masks))}" if pair.masks else "no mask"
            raise DataError(f"{path} has {found}. Give it one of the same name, or remove it.")
        image = self._data.read(path)
        assert image.file is not None
        values, turn = image.file.values, image.file.orientation
        mask = read_mask(pair.masks[0], turn if self._format.orientation == "stored" else 1)
        check_same_size(mask.content, path, values.shape[:2], turn != 1)
        self._split.labels_of(mask.content)
        if image.file.georeferenced:
            check_same_grid(path, pair.masks[0])
        bands, valid = summarise_bands(image.file, self._data.image_format)
        self._findings[path] = Finding(pair, values.shape[:2], turn != 1, bands, mask.content)
        encoding = self._format.encoding
        return replace(image, mask=void_no_data(encoding.apply(mask), valid, encoding.ignore_index))

    def check_usable(self) -> None:
        """Refuse masks that are all unusable. This usually reads one pair, and keeps it for `read`."""
        encoding, seen = self._format.encoding, set()
        # In masks of 0 and 255, the foreground could be taken for void. Seeing both classes rules that out.
        needed = {0, 1} if len(self._data.classes) == 2 and not encoding.void_is_stated else set()
        for path in self.pairs:
            try:
                image = self.read(path)
            except DataError as error:
                self._read_early[path] = DataError(str(error))
                continue
            if len(self._findings) == 1:
                self._read_early[path] = image
                print(f"Masks are paired as {path} is with {self.pairs[path].masks[0]}", file=sys.stderr)
            seen |= {label for label in needed if np.any(image.mask == label)}
            if seen == needed:
                return
        if not self._findings:
            refuse([str(error) for error in self._read_early.values()])
        refuse(build_split_report(self._split, list(self._findings.values())).problems)

    def print_warnings(self) -> None:
        """Print the warnings about the pairs that have been read."""
        for warning in build_split_report(self._split, list(self._findings.values())).warnings:
            print(f"Warning: {warning}", file=sys.stderr)

    def tally(self, sample: SegDataSample) -> Tally:
        return self._metric.tally_of(sample.to_dict())

    def metrics(self, tally: Tally) -> dict[str, Any]:
        """UncertaintyMetric's results and each class's IoU. An undefined one is None."""
        ious = zip(self._data.classes, class_iou(*class_areas(tally)), strict=True)
        scores = self._metric.compute_metrics([tally]) | {f"IoU.{name}": value for name, value in ious}
        return {name: float(value) if math.isfinite(value) else None for name, value in scores.items()}
