"""The masks of `predict --labels`: pair them with the images, read and check them, and compute the metrics."""

import math
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.structures import PixelData
from mmseg.structures import SegDataSample
from torch import Tensor

from mmseg_vbll.errors import DataError, refuse
from mmseg_vbll.evaluation import UncertaintyMetric
from mmseg_vbll.evaluation.scores import class_areas, class_iou
from mmseg_vbll.evaluation.state import MetricState
from mmseg_vbll.inference.model import LoadedModel
from mmseg_vbll.inference.sources import ImageSource
from mmseg_vbll.io.band_summary import summarise_bands
from mmseg_vbll.labels import find_labels
from mmseg_vbll.labels.checks import only_mask
from mmseg_vbll.log import logger
from mmseg_vbll.models.blocks import TensorBlock

LabelledImage = tuple[ImageSource, np.ndarray]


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
        self._model, self._labels = model, find_labels(folder, names, model.masks, unknown, void)
        encoding, anomalies = self._labels.spec.encoding, self._labels.spec.anomalies
        #: Whether they mark only unknown objects, and so must not be shown as classes.
        self.are_anomalies = anomalies
        self.pairs = {pair.image: pair for pair in self._labels.pairs}
        ignored, classes = encoding.ignore_index, 2 if anomalies else len(model.classes)
        ids = sorted({label for label in encoding.labels.values() if classes <= label != ignored})
        self._metric = UncertaintyMetric(unknown_ids=ids, anomaly_masks=anomalies, ignore_index=ignored)
        self._metric.dataset_meta = dict(classes=model.classes)
        self._read_early: dict[Path, LabelledImage | DataError] = {}

    def checksums(self, path: Path) -> list[int]:
        """Numbers that change with the image's labels, and with their meaning where that is not the config's."""
        if not (masks := self.pairs[path].masks):
            return []
        usual, void = self._model.masks.encoding.labels, self._labels.spec.encoding.ignore_index
        meanings = self._labels.spec.for_file(masks[0]).encoding.labels.items()
        unusual = [(value, label) for value, label in meanings if usual.get(value, void) != label]
        meaning = repr((unusual, self.are_anomalies)).encode() if unusual or self.are_anomalies else b""
        # Stored runs may have scores against YOLO's polygons without their outlines.
        return [zlib.crc32(masks[0].read_bytes() + meaning + b"outlined" * (Path(masks[0]).suffix == ".txt"))]

    def read(self, path: Path) -> LabelledImage:
        """The image and its H×W labels. Raises DataError if either is unusable."""
        early = self._read_early.pop(path, None)
        if isinstance(early, DataError):
            raise early
        if early is not None:
            return early
        pair = self.pairs[path]
        only_mask(pair)
        source = self._model.open_image(path)
        assert source.file is not None
        valid = source.raster.valid if source.raster else summarise_bands(source.file, self._model.image_format)[1]
        return source, self._labels.read(pair, source.size, valid, source.file)

    def check_usable(self) -> None:
        """Refuse masks that are all unusable. This usually reads one pair, and keeps it for `read`."""
        for path, pair in self.pairs.items():
            try:
                self._read_early[path] = self.read(path)
            except DataError as error:
                self._read_early[path] = DataError(str(error))
                continue
            logger.info(f"Masks are paired as {path} is with {pair.masks[0]}")
            return
        refuse([str(error) for error in self._read_early.values()])

    def metric_state(self, block: TensorBlock, mask: Tensor, source: ImageSource) -> MetricState:
        """The statistics of a block that has its logits, against its 1×h×w part of the mask."""
        sample = SegDataSample(metainfo=dict(img_path=source.name), gt_sem_seg=PixelData(data=mask))
        return self._metric.state_of(block.to_sample(sample).to_dict())

    def metrics(self, state: MetricState) -> dict[str, Any]:
        """UncertaintyMetric's results and each class's IoU. An undefined one is None."""
        scored = ("", "calibration") in state
        ious = zip(self._model.classes, class_iou(*class_areas(state)), strict=True) if scored else ()
        scores = self._metric.compute_metrics([state])
        prefix = "strokes_only." * ("strokes_only.mIoU" in scores)
        scores |= {f"{prefix}IoU.{name}": value for name, value in ious}
        return {name: float(value) if math.isfinite(value) else None for name, value in scores.items()}
