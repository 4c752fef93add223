"""Turn strokes and answers into the weighted pixels that the learner is fitted on."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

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


def parts_under(stroke: Stroke, images: Images) -> list[int]:
    """The parts that a stroke may touch. There are none if its image is gone, or has another size."""
    points, under = np.array(stroke.points), []
    (left, top), (right, bottom) = points.min(0) - stroke.radius, points.max(0) + stroke.radius
    boxes = [(top, left, bottom, right), *filter(None, [stroke.box])]
    for index in images.parts_of.get(stroke.image, ()):
        part = images.parts[index]
        top, left, bottom, right = part.box
        touches = all(box[0] < bottom and box[1] < right and box[2] > top and box[3] > left for box in boxes)
        if touches and part.file_size == tuple(stroke.size):
            under.append(index)
    return under


def _samples(strokes: Sequence[Stroke], index: int, encoder: Encoder) -> list[_Sample]:
    """Sample what is left of each of a part's strokes, once later ones have painted over it or erased it."""
    part, features = encoder.images.parts[index], encoder.features(index)
    painted, samples = paint(strokes, part.top, part.left, *part.size), []
    patches = np.divide(features.levels[1].shape[2:], part.size)
    for stroke in (stroke for stroke in strokes if stroke.label is not None):
        patch = stroke.patch()
        pixels = np.argwhere(patch.inside) + np.array([patch.top - part.top, patch.left - part.left])
        pixels = pixels[((pixels >= 0) & (pixels < part.size)).all(1)]
        if stroke.label != CANT_TELL:
            pixels = pixels[painted[tuple(pixels.T)] == stroke.label]
        if features.valid is not None:
            pixels = pixels[features.valid[tuple(pixels.T)]]
        if len(pixels):
            rows, columns = (pixels * patches).astype(int).T
            touched = np.count_nonzero(np.bincount(rows * part.size[1] + columns))
            count = min(len(pixels), _PATCH_PIXELS * touched, _STROKE_PIXELS)
            chosen = np.random.default_rng(0).choice(pixels, count, replace=False)
            # Neighbouring patches are much alike, so a stroke is worth far fewer observations than it has.
            samples.append(_Sample(features.at(chosen), int(stroke.label or 0), math.sqrt(touched), index))
    return samples


class LabelledPixels:
    """Keeps each part's samples until its strokes change. One thread may use it at a time."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._sampled: dict[int, tuple[list[Stroke], list[_Sample]]] = {}

    def update(self, strokes: Iterable[tuple[Stroke, Sequence[int]]]) -> tuple[Examples, Tensor]:
        """Takes each stroke with the parts under it. Also returns the rows where the user could not tell."""
        by_part, widths = defaultdict(list), self._encoder.widths
        for stroke, parts in strokes:
            for index in parts:
                by_part[index].append(stroke)
        self._sampled = {index: kept for index, kept in self._sampled.items() if kept[0] == by_part.get(index)}
        for index in by_part.keys() - self._sampled.keys():
            with suppress(DataError):
                self._sampled[index] = by_part[index], _samples(by_part[index], index, self._encoder)

        samples = [sample for index in sorted(self._sampled) for sample in self._sampled[index][1]]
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
