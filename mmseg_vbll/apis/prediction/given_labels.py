"""The masks of `predict --labels`: pair them with the images, read and check them, and compute the metrics."""

import math
import sys
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from mmseg.structures import SegDataSample

from mmseg_vbll.apis.prediction.label_format import LabelFormat
from mmseg_vbll.apis.prediction.label_sources import find_labels
from mmseg_vbll.datasets.checks import Split, build_split_report, refuse
from mmseg_vbll.datasets.survey import Finding
from mmseg_vbll.datasets.transforms import void_no_data
from mmseg_vbll.errors import DataError
from mmseg_vbll.evaluation import UncertaintyMetric
from mmseg_vbll.evaluation.report import class_areas
from mmseg_vbll.evaluation.scores import class_iou
from mmseg_vbll.evaluation.tally import Tally
from mmseg_vbll.files.band_summary import summarise_bands
from mmseg_vbll.files.geotiff import check_same_grid
from mmseg_vbll.files.listing import Pairing
from mmseg_vbll.files.pairs import only_mask, read_mask_of
from mmseg_vbll.files.soft_edges import with_edges
from mmseg_vbll.loading.data import InputImage
from mmseg_vbll.loading.model import LoadedModel


class GivenLabels:
    """The labels at `folder`, which are masks or an export, for the images in `names`.

    Masks are read as the model's own test masks are, and an export by its class names. `unknown` and `void` are
    those of `predict`.

    Attributes:
        pairs: each image's pair.
        findings: what the checks need of each pair that has been read.
    """

    def __init__(
        self,
        folder: Path,
        names: Mapping[Path, str],
        model: LoadedModel,
        unknown: Sequence[object] = (),
        void: Sequence[object] = (),
    ) -> None:
        self._data, self._format = data, masks = model.data, model.masks
        source = find_labels(folder, names, LabelFormat.of(model), unknown, void)
        self._encoding, self._anomalies = encoding, anomalies = source.encoding, source.anomalies
        self.pairs = {pair.image: pair for pair in source.pairs}
        classes, palette = (["known", "unknown"], []) if anomalies else (data.classes, data.palette)
        orientation = "upright" if source.upright else masks.orientation
        self._split = Split(
            "given", Pairing(source.pairs), classes, encoding, orientation, data.image_format, palette
        )
        ignored = encoding.ignore_index
        ids = sorted({label for label in encoding.labels.values() if len(classes) <= label != ignored})
        self._metric = UncertaintyMetric(unknown_ids=ids, anomaly_masks=anomalies, ignore_index=ignored)
        self._metric.dataset_meta = dict(classes=data.classes)
        self.findings: dict[Path, Finding] = {}
        self._read_early: dict[Path, InputImage | DataError] = {}

    def checksums(self, path: Path) -> list[int]:
        """Numbers that change with the image's labels, and with their meaning where that is not the config's."""
        own, usual = self._encoding.labels, self._format.encoding.labels
        other = [
            (value, label)
            for value, label in own.items()
            if usual.get(value, self._encoding.ignore_index) != label
        ]
        meaning = repr((other, self._anomalies)).encode() if other or self._anomalies else b""
        return [zlib.crc32(mask.read_bytes() + meaning) for mask in self.pairs[path].masks[:1]]

    def read(self, path: Path) -> InputImage:
        """The image with its mask. Raises DataError if either is unusable."""
        early = self._read_early.pop(path, None)
        if isinstance(early, DataError):
            raise early
        if early is not None:
            return early
        pair = self.pairs[path]
        source = only_mask(pair)
        image = self._data.read(path)
        assert image.file is not None
        values, turn = image.file.values, image.file.orientation
        bands, valid = summarise_bands(image.file, self._data.image_format)
        mask = read_mask_of(path, source, values.shape[:2], turn, self._split.orientation, valid)
        self._split.labels_of(with_edges(mask) if self._encoding.soft_edges else mask.content)
        if image.file.georeferenced and isinstance(source, Path):
            check_same_grid(path, source)
        self.findings[path] = Finding(pair, values.shape[:2], turn != 1, bands, mask.content)
        encoding = self._encoding
        return replace(image, mask=void_no_data(encoding.apply(mask), valid, encoding.ignore_index))

    def check_usable(self) -> None:
        """Refuse masks that are all unusable. This usually reads one pair, and keeps it for `read`."""
        encoding, seen = self._encoding, set()
        # In masks of 0 and 255, the foreground could be taken for void. Seeing both classes rules that out.
        needed = {0, 1} if len(self._data.classes) == 2 and not encoding.void_is_stated else set()
        for path in self.pairs:
            try:
                image = self.read(path)
            except DataError as error:
                self._read_early[path] = DataError(str(error))
                continue
            if len(self.findings) == 1:
                self._read_early[path] = image
                print(f"Masks are paired as {path} is with {self.pairs[path].masks[0]}", file=sys.stderr)
            seen |= {label for label in needed if np.any(image.mask == label)}
            if seen == needed:
                return
        if not self.findings:
            refuse([str(error) for error in self._read_early.values()])
        refuse(build_split_report(self._split, list(self.findings.values())).problems)

    def print_warnings(self) -> None:
        """Print the warnings about the pairs that have been read."""
        for warning in build_split_report(self._split, list(self.findings.values())).warnings:
            print(f"Warning: {warning}", file=sys.stderr)

    def tally(self, sample: SegDataSample) -> Tally:
        """Labels that only mark unknown objects are then taken off the sample, lest they be shown as classes."""
        tally = self._metric.tally_of(sample.to_dict())
        if self._anomalies:
            del sample.gt_sem_seg
        return tally

    def metrics(self, tally: Tally) -> dict[str, Any]:
        """UncertaintyMetric's results and each class's IoU. An undefined one is None."""
        scored = ("", "calibration") in tally
        ious = zip(self._data.classes, class_iou(*class_areas(tally)), strict=True) if scored else ()
        scores = self._metric.compute_metrics([tally]) | {f"IoU.{name}": value for name, value in ious}
        return {name: float(value) if math.isfinite(value) else None for name, value in scores.items()}
