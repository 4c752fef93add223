"""One image's prediction as arrays, and what a run keeps of it."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from mmseg.structures import SegDataSample
from torch import Tensor

from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.evaluation.image_scores import class_doubts, region_scores, without_thin_lines
from mmseg_vbll.evaluation.label_mistakes import disputes
from mmseg_vbll.models.samples import DEPTH_FIELDS, MAP_FIELDS

# The page, and the scores that look at regions, take every n-th pixel of an image that is larger than this.
_VIEW_PIXELS, _VIEW_SIDE = 2**21, 8192
_UNBOUNDED = ("epistemic", *DEPTH_FIELDS)


@dataclass(frozen=True)
class ImageRecord:
    """What a run remembers of an image once its files are on disk.

    Attributes:
        name: its outputs' name.
        source: its file.
        size: its height and width.
        scores: by their names.
        classes: for each class that is predicted or in the mask, its index, share and mean doubt.
        peaks: the 99.9th percentile of each map that has no natural top.
        disputes: for each class of the mask that the model contradicts, it, the predicted one, and how strongly.
        stamp: changes with the input files.
        labels_checksum: of the file of labels as it was written.
    """

    name: str
    source: str
    size: list[int]
    scores: dict[str, float]
    classes: list[list[float]]
    peaks: dict[str, float]
    disputes: list[list[float]] = field(default_factory=list)
    stamp: list[int] = field(default_factory=list)
    labels_checksum: int | None = None


def _logits(sample: SegDataSample) -> Tensor:
    logits = sample.seg_logits.data.float()
    # mmseg stores a one-channel head's output as a probability.
    return torch.cat([1 - logits, logits]).clamp(min=1e-12).log() if len(logits) == 1 else logits


def arrays_of(sample: SegDataSample, probs: bool = False) -> dict[str, np.ndarray]:
    """The H×W `labels` and maps that the sample has, and on request its K×H×W `probs`."""
    fields = {name: sample.get(own) for name, own in (MAP_FIELDS | DEPTH_FIELDS).items() if own in sample}
    if not fields.keys() & {"total", "epistemic_std"}:
        raise ConfigError("The model gives no entropy maps. Set model.type='UncertaintyEncoderDecoder'.")
    arrays = {name: values.data[0].float().cpu().numpy() for name, values in fields.items()}
    if not all(np.isfinite(values.sum(dtype=np.float64)) for values in arrays.values()):
        source = sample.get("img_path") or "the image"
        raise DataError(f"The maps of {source} are not finite. Check the training log for a NaN loss.")
    if "pred_sem_seg" in sample:
        arrays["labels"] = sample.pred_sem_seg.data[0].cpu().numpy()
        arrays |= dict(probs=_logits(sample).softmax(0).cpu().numpy()) if probs else {}
    return arrays


class ImageResult:
    """`arrays` have the image's size. `planes` are those that the page shows, with any `truth` and `suspect`."""

    def __init__(self, sample: SegDataSample, classes: int, probs: bool) -> None:
        self.arrays = arrays_of(sample, probs)
        self.maps = {name: values for name, values in self.arrays.items() if name not in ("labels", "probs")}
        self.size = next(iter(self.maps.values())).shape
        step = math.ceil(max(math.sqrt(math.prod(self.size) / _VIEW_PIXELS), max(self.size) / _VIEW_SIDE))
        self.planes = {name: values[::step, ::step] for name, values in self.arrays.items() if name != "probs"}
        self._error_rate: float | None = None
        if "labels" in self.arrays and "gt_sem_seg" in sample and tuple(sample.gt_sem_seg.shape) == self.size:
            self._compare(sample, classes, step)

    def _compare(self, sample: SegDataSample, classes: int, step: int) -> None:
        truth = sample.gt_sem_seg.data[0].cpu().numpy()
        labelled = (truth >= 0) & (truth < classes)
        if not labelled.any():
            return
        self._error_rate = float(((truth != self.arrays["labels"]) & labelled).sum() / labelled.sum())
        shown = self.planes["truth"] = np.where(labelled, truth, classes)[::step, ::step]
        logits, predicted = _logits(sample)[:, ::step, ::step], self.planes["labels"]
        own, other = (
            logits.gather(0, torch.as_tensor(labels.copy()).to(logits.device, torch.long)[None])[0].cpu().numpy()
            for labels in (predicted, np.where(shown < classes, shown, predicted))
        )
        # The log odds against the mask. Thin lines are only a boundary that was drawn a little differently.
        self.planes["suspect"] = without_thin_lines((own - other).clip(0, 20))

    def record(self, name: str, source: str) -> ImageRecord:
        scores = {} if self._error_rate is None else dict(error_rate=self._error_rate)
        scores |= region_scores(self.planes)
        scores |= {f"mean_{key}": float(values.mean()) for key, values in self.maps.items()}
        classes = {}
        if "truth" in self.planes:
            classes = dict.fromkeys(np.unique(self.planes["truth"]).tolist(), (0.0, 0.0))
        if "labels" in self.planes:
            classes |= class_doubts(self.planes["labels"], self.planes["confidence"])
        peaks = {key: float(np.quantile(self.planes[key], 0.999)) for key in _UNBOUNDED if key in self.maps}
        rows = [[index, *values] for index, values in sorted(classes.items())]
        return ImageRecord(
            name,
            source,
            list(self.size),
            scores,
            rows,
            peaks,
            disputes(self.planes) if "truth" in self.planes else [],
        )
