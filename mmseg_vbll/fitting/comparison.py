"""Score a model on whole held-out masks, and compare it there with its successor."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.special import bdtr
from torch import Tensor

from mmseg_vbll.evaluation.scores import class_iou
from mmseg_vbll.fitting.held_out import sample_outputs
from mmseg_vbll.fitting.labelled_images import LabelledImages
from mmseg_vbll.fitting.model_selection import Scores, score
from mmseg_vbll.models import UncertaintyEncoderDecoder


@dataclass(frozen=True)
class Comparison:
    """Two models' results, from a sample of pixels. `before` and `after` cover the earlier model's classes.

    Attributes:
        images: the number of held-out images.
        improved: on how many of them fewer pixels are wrong.
        worsened: on how many more are.
        iou: each class's percentage, before and after. None where a model or the masks lack the class.
    """

    images: int
    improved: int
    worsened: int
    before: Scores
    after: Scores
    iou: dict[str, tuple[float | None, float | None]]

    @property
    def may_be_chance(self) -> bool:
        """Whether a two-sided sign test at 5% finds no difference."""
        return bool(2 * bdtr(min(self.improved, self.worsened), self.improved + self.worsened, 0.5) > 0.05)


@dataclass(frozen=True)
class _ForModel:
    """The images, with void for the classes that a model lacks, and for any strokes on their masks."""

    images: LabelledImages
    model: UncertaintyEncoderDecoder

    def __len__(self) -> int:
        return len(self.images)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for packed in self.images:
            mask = packed["data_samples"].gt_sem_seg.data
            mask[mask >= self.model.num_classes] = self.model.decode_head.ignore_index
            if (strokes := packed["data_samples"].get("stroke_pixels")) is not None:
                mask[0, torch.from_numpy(strokes)] = self.model.decode_head.ignore_index
            yield packed


def _predictions(
    model: UncertaintyEncoderDecoder, images: LabelledImages
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return P labelled pixels' P×K log probabilities, labels, weights and images."""
    sample = sample_outputs(model, _ForModel(images, model))
    probs, labels, indices = sample.predict(model).log_probs.exp().cpu(), sample.labels.cpu(), sample.images.cpu()
    # Where a mask could not show a class, to predict it on the background is no error.
    for index, unlisted in enumerate(images.unlisted_classes()):
        for label in (label for label in unlisted if label < model.num_classes):
            rows = (indices == index) & (labels == images.background)
            probs[rows, images.background] += probs[rows, label]
            probs[rows, label] = 0
    known = labels < model.num_classes
    return probs[known].clamp(min=1e-30).log(), labels[known], sample.weights.cpu()[known], indices[known]


def _results(
    model: UncertaintyEncoderDecoder, images: LabelledImages, shared: int
) -> tuple[Scores, list[float | None], np.ndarray]:
    """Return the scores on the first `shared` classes, each class's IoU, and each image's wrong pixels."""
    log_probs, labels, weights, indices = _predictions(model, images)
    predicted, count = log_probs.argmax(1), model.num_classes

    def ious(rows: Tensor) -> np.ndarray:
        hits, areas = weights * rows * (predicted == labels), weights * rows
        return class_iou(
            *(np.bincount(*pair, count) for pair in ((labels, hits), (predicted, areas), (labels, areas)))
        )

    rows = labels < shared
    iou = np.concatenate([ious(rows)[:shared], ious(torch.ones_like(rows))[shared:]])
    # Masks that could not show a class cannot score it.
    iou[list(set(range(count)).intersection(*images.unlisted_classes()))] = np.nan
    scores = replace(score(log_probs[rows], labels[rows], weights[rows]), miou=float(np.nanmean(iou[:shared])))
    scored = [
        np.isfinite(value) and (label < shared or (labels == label).any()) for label, value in enumerate(iou)
    ]
    wrong = np.bincount(indices, weights * rows * (predicted != labels), len(images))
    return scores, [float(value) if ok else None for value, ok in zip(iou, scored, strict=True)], wrong


def score_whole_masks(model: UncertaintyEncoderDecoder, images: LabelledImages) -> Scores | None:
    """Score on those of the images that have whole masks, if any do."""
    return _results(model, whole, model.num_classes)[0] if (whole := images.with_whole_masks()) else None


def compare(
    earlier: UncertaintyEncoderDecoder,
    later: UncertaintyEncoderDecoder,
    images: LabelledImages,
    names: Sequence[str],
) -> Comparison:
    """`images` have whole masks of the classes `names`, of which the `earlier` model has the first."""
    before, iou_before, wrong_before = _results(earlier, images, earlier.num_classes)
    after, iou_after, wrong_after = _results(later, images, earlier.num_classes)
    iou_before += [None] * (len(names) - len(iou_before))
    iou = dict(zip(names, zip(iou_before, iou_after, strict=True), strict=True))
    improved, worsened = int((wrong_after < wrong_before).sum()), int((wrong_after > wrong_before).sum())
    return Comparison(len(images), improved, worsened, before, after, iou)
