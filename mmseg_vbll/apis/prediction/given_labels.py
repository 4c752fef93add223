"""The masks of `predict --labels`: pair them with the images, read and check them, and compute the metrics."""

import math
import sys
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmseg.structures import SegDataSample

from mmseg_vbll.errors import DataError
from mmseg_vbll.evaluation import UncertaintyMetric
from mmseg_vbll.evaluation.report import class_areas
from mmseg_vbll.evaluation.scores import class_iou
from mmseg_vbll.evaluation.tally import MetricState
from mmseg_vbll.inference.data import InputImage
from mmseg_vbll.inference.model import LoadedModel
from mmseg_vbll.io.band_summary import summarise_bands
from mmseg_vbll.labels import find_labels
from mmseg_vbll.labels.problems import refuse
from mmseg_vbll.labels.reader import only_mask


class GivenLabels:
    """The labels at `folder`, which are masks or an export, for the images in `names`.

    Masks are read as the model's own test masks are, and an export by its class names. `unknown` and `void` are
    those of `predict`.

    Attributes:
        pairs: each image's pair.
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
        self._labels = find_labels(folder, names, masks, unknown, void)
        self._encoding, self._anomalies = encoding, anomalies = (
            self._labels.spec.encoding,
            self._labels.spec.anomalies,
        )
        self.pairs = {pair.image: pair for pair in self._labels.pairs}
        ignored, classes = encoding.ignore_index, 2 if anomalies else len(data.classes)
        ids = sorted({label for label in encoding.labels.values() if classes <= label != ignored})
        self._metric = UncertaintyMetric(unknown_ids=ids, anomaly_masks=anomalies, ignore_index=ignored)
        self._metric.dataset_meta = dict(classes=data.classes)
        self._read_early: dict[Path, InputImage | DataError] = {}

    def checksums(self, path: Path) -> list[int]:
        """Numbers that change with the image's labels, and with their meaning where that is not the config's."""
        if not (masks := self.pairs[path].masks):
            return []
        own, usual = self._labels.spec.for_file(masks[0]).encoding.labels, self._format.encoding.labels
        other = [
            (value, label)
            for value, label in own.items()
            if usual.get(value, self._encoding.ignore_index) != label
        ]
        meaning = repr((other, self._anomalies)).encode() if other or self._anomalies else b""
        # Stored runs may have scores against YOLO's polygons without their outlines.
        return [zlib.crc32(masks[0].read_bytes() + meaning + b"outlined" * (Path(masks[0]).suffix == ".txt"))]

    def read(self, path: Path) -> InputImage:
        """The image with its mask. Raises DataError if either is unusable."""
        early = self._read_early.pop(path, None)
        if isinstance(early, DataError):
            raise early
        if early is not None:
            return early
        pair = self.pairs[path]
        only_mask(pair)
        image = self._data.read(path)
        assert image.file is not None
        valid = image.valid if image.raster else summarise_bands(image.file, self._data.image_format)[1]
        return replace(image, mask=self._labels.read(pair, image.file.values.shape[:2], valid, image.file))

    def check_usable(self) -> None:
        """Refuse masks that are all unusable. This usually reads one pair, and keeps it for `read`."""
        for path, pair in self.pairs.items():
            try:
                self._read_early[path] = self.read(path)
            except DataError as error:
                self._read_early[path] = DataError(str(error))
                continue
            print(f"Masks are paired as {path} is with {pair.masks[0]}", file=sys.stderr)
            return
        refuse([str(error) for error in self._read_early.values()])

    def tally(self, sample: SegDataSample) -> MetricState:
        """Labels that only mark unknown objects are then taken off the sample, lest they be shown as classes."""
        tally = self._metric.tally_of(sample.to_dict())
        if self._anomalies:
            del sample.gt_sem_seg
        return tally

    def metrics(self, tally: MetricState) -> dict[str, Any]:
        """UncertaintyMetric's results and each class's IoU. An undefined one is None."""
        scored = ("", "calibration") in tally
        ious = zip(self._data.classes, class_iou(*class_areas(tally)), strict=True) if scored else ()
        scores = self._metric.compute_metrics([tally])
        prefix = "strokes_only." * ("strokes_only.mIoU" in scores)
        scores |= {f"{prefix}IoU.{name}": value for name, value in ious}
        return {name: float(value) if math.isfinite(value) else None for name, value in scores.items()}
