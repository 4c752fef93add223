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
        strokes: H×W, true where a later source's strokes set the label. None with one source.
        unlisted: the classes that no whole mask of it could show, and that its background may therefore hide.
    """

    labels: np.ndarray
    strokes: np.ndarray | None
    unlisted: list[int]


def combine_masks(spec: MaskSpec, image: ImageInfo, sources: Sequence[str | Path | ShapeAnnotation]) -> Combined:
    """Each mask wins where it has a label. But its background hides no class that its source does not list."""
    labels, void = spec.read_labels(image, sources[0]), spec.encoding.ignore_index
    unlisted = set(range(len(spec.classes))) - set(spec.for_file(sources[0]).encoding.labels.values())
    strokes = np.zeros(labels.shape, bool) if len(sources) > 1 else None
    for source in sources[1:]:
        later, listed = spec.read_labels(image, source), set(spec.for_file(source).encoding.labels.values())
        wins, sparse = later != void, is_sparse(later, void)
        if not sparse:
            wins &= (later != spec.background) | np.isin(labels, [*listed, void])
            unlisted -= listed
        labels, strokes = np.where(wins, later, labels), np.where(wins, sparse, strokes)
    return Combined(labels, strokes, sorted(unlisted) if spec.background is not None else [])
