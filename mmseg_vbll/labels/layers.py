"""Combine the masks that several sources have for one image, so that later ones correct earlier ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmseg_vbll.io.annotations.shapes import ShapeAnnotation
from mmseg_vbll.labels.checks import is_sparse
from mmseg_vbll.labels.mask_file import ImageInfo
from mmseg_vbll.labels.spec import MaskSpec


@dataclass(frozen=True)
class Combined:
    """An image's labels from all its sources.

    Attributes:
        labels: H×W.
        strokes: H×W, true where strokes set the label. None with one source.
        unlisted: the classes that no whole mask of it could show, and that its background may therefore hide.
    """

    labels: np.ndarray
    strokes: np.ndarray | None
    unlisted: list[int]


def combine_masks(spec: MaskSpec, image: ImageInfo, sources: Sequence[str | Path | ShapeAnnotation]) -> Combined:
    """Each mask wins where it has a label. But its background hides no class that its source does not list."""
    layers = [(spec.read_labels(image, own), set(spec.for_file(own).encoding.labels.values())) for own in sources]
    classes, void = set() if spec.background is None else set(range(len(spec.classes))), spec.encoding.ignore_index
    if len(layers) == 1:
        return Combined(layers[0][0], None, sorted(classes - layers[0][1]))
    labels, strokes = np.full_like(layers[0][0], void), np.zeros(layers[0][0].shape, bool)
    for later, listed in layers:
        wins, sparse = later != void, is_sparse(later, void)
        if not sparse:
            wins &= (later != spec.background) | np.isin(labels, [*listed, void])
            classes -= listed
        labels, strokes = np.where(wins, later, labels), np.where(wins, sparse, strokes)
    return Combined(labels, strokes, sorted(classes) if (~strokes & (labels != void)).any() else [])
