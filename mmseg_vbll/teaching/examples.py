"""Turn strokes and answers into the weighted pixels that the learner is fitted on."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.annotations.answers import CANT_TELL, Stroke, paint
from mmseg_vbll.teaching.encoder import Encoder
from mmseg_vbll.teaching.images import Images

# The most pixels that are sampled for each patch under a stroke, for one stroke, and for all strokes.
_PATCH_PIXELS, _STROKE_PIXELS, _PIXELS = 4, 32, 4096


@dataclass(frozen=True)
class Examples:
    """P pixels' `rows`, their `labels`, how many observations each is worth, and the ids of their `parts`."""

    rows: Tensor
    labels: Tensor
    weights: Tensor
    parts: Tensor


@dataclass(frozen=True)
class _Sample:
    """The rows of some of a stroke's pixels, in random order, and how many observations the stroke is worth."""

    rows: Tensor
    label: int
    weight: float
    part: int


def _reach(stroke: Stroke) -> tuple[float, float, float, float]:
    """A top, left, bottom and right that hold the stroke."""
    (xs, ys), margin = zip(*stroke.points, strict=True), stroke.radius + 2
    return min(ys) - margin, min(xs) - margin, max(ys) + margin, max(xs) + margin


def _overlap(boxes: Any, other: Sequence[float] | np.ndarray) -> Any:
    """Takes one box, or 4×N of them."""
    return (boxes[0] < other[2]) & (boxes[1] < other[3]) & (boxes[2] > other[0]) & (boxes[3] > other[1])


def parts_under(stroke: Stroke, images: Images) -> list[int]:
    """The parts that a stroke may touch. There are none if its image is gone, or has another size."""
    boxes = [_reach(stroke), *filter(None, [stroke.box])]
    return [
        index
        for index in images.parts_of.get(stroke.image, ())
        if images.parts[index].file_size == tuple(stroke.size)
        and all(_overlap(box, images.parts[index].box) for box in boxes)
    ]


def _sample(stroke: Stroke, later: Sequence[Stroke], index: int, encoder: Encoder) -> _Sample | None:
    """Sample what is left of a stroke in a part, once the `later` ones have painted over it or erased it."""
    part, features, patch = encoder.images.parts[index], encoder.features(index), stroke.patch()
    inside = patch.inside
    if later and stroke.label != CANT_TELL:
        inside = inside & (paint([stroke, *later], patch.top, patch.left, *inside.shape) == stroke.label)
    pixels = np.argwhere(inside) + np.array([patch.top - part.top, patch.left - part.left])
    pixels = pixels[((pixels >= 0) & (pixels < part.size)).all(1)]
    if features.valid is not None:
        pixels = pixels[features.valid[tuple(pixels.T)]]
    if stroke.label is None or not len(pixels):
        return None
    rows, columns = (pixels * np.divide(features.levels[1].shape[2:], part.size)).astype(int).T
    touched = int(np.count_nonzero(np.bincount(rows * part.size[1] + columns)))
    count = min(len(pixels), _PATCH_PIXELS * touched, _STROKE_PIXELS)
    chosen = np.random.default_rng(0).choice(pixels, count, replace=False)
    # Neighbouring patches are much alike, so a stroke is worth far fewer observations than it has.
    return _Sample(features.at(chosen), stroke.label, math.sqrt(touched), index)


class LabelledPixels:
    """Keeps each stroke's sample until one that overlaps it comes or goes. One thread may use it at a time."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._strokes: dict[int, list[Stroke]] = {}
        # For each part, by the keys and labels of a stroke and of the later ones that overlap it.
        self._samples: dict[int, dict[tuple, _Sample | None]] = {}

    def _resample(self, index: int, strokes: list[Stroke]) -> None:
        kept, samples, boxes = self._samples.get(index, {}), {}, np.array(list(map(_reach, strokes))).T
        for next_number, stroke in enumerate(strokes, 1):
            overlaps = _overlap(boxes[:, next_number:], boxes[:, next_number - 1])
            later = [strokes[next_number + offset] for offset in np.flatnonzero(overlaps)]
            name = tuple((each.key, each.label) for each in (stroke, *later))
            with suppress(DataError):
                samples[name] = kept[name] if name in kept else _sample(stroke, later, index, self._encoder)
        self._samples[index] = samples

    def update(self, strokes: Iterable[tuple[Stroke, Sequence[int]]]) -> tuple[Examples, Tensor]:
        """Takes each stroke with the parts under it. Also returns the rows where the user could not tell."""
        by_part, widths = defaultdict(list), self._encoder.widths
        for stroke, parts in strokes:
            for index in parts:
                by_part[index].append(stroke)
        for index in (index for index in by_part if by_part[index] != self._strokes.get(index)):
            self._resample(index, by_part[index])
        self._strokes = by_part

        samples = [sample for index in sorted(by_part) for sample in self._samples[index].values() if sample]
        labelled = [sample for sample in samples if sample.label != CANT_TELL]
        none = torch.empty(0, widths.features + widths.base)
        counts = np.array([len(sample.rows) for sample in labelled], int)
        most = next((n for n in range(_STROKE_PIXELS, 1, -1) if np.minimum(counts, n).sum() <= _PIXELS), 1)
        counts = np.minimum(counts, most)
        examples = Examples(
            torch.cat([none, *(sample.rows[:most] for sample in labelled)]),
            torch.from_numpy(np.repeat([sample.label for sample in labelled], counts)).long(),
            torch.from_numpy(np.repeat([sample.weight for sample in labelled] / counts, counts)).float(),
            torch.from_numpy(np.repeat([sample.part for sample in labelled], counts)).long(),
        )
        return examples, torch.cat([none, *(sample.rows for sample in samples if sample.label == CANT_TELL)])
