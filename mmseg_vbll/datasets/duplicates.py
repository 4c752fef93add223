"""Find images that occur twice, even after resizing, another compression, a flip or a quarter turn."""

from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path

import cv2
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

_SIDE = 16
# The correlation of two thumbnails above which they count as one image.
_ALIKE = 0.995
# The same for their detail. Unlike images of a microscope or a sky may share a smooth shading.
_DETAIL_ALIKE = 0.95
_MOST_LINKS, _MOST_COPIES = 32, 8
_REACH = (2 - 2 * _ALIKE) ** 0.5


def thumbnail_of(values: np.ndarray, valid: np.ndarray | None) -> np.ndarray | None:
    """One band at 16×16, with mean 0 and length 1. None for a flat image."""
    step = max(min(values.shape[:2]) // 256, 1)
    band = np.atleast_3d(values)[::step, ::step, min(values.ndim - 2, np.atleast_3d(values).shape[2] - 1)]
    if valid is not None:
        # A shared no-data corner would make any two scenes alike.
        known = valid[::step, ::step]
        band = np.where(known, band, band[known].mean() if known.any() else 0)
    small = cv2.resize(band.astype(np.float32), (_SIDE, _SIDE), interpolation=cv2.INTER_AREA).astype(float)
    length = np.linalg.norm(small - small.mean())
    return ((small - small.mean()) / length).astype(np.float32) if length > 1e-4 * np.abs(small).max() else None


def _coarse(thumbnails: np.ndarray) -> np.ndarray:
    """Searching at 4×4 is far quicker than comparing every pair. Pooling never lengthens a distance."""
    return thumbnails.reshape(-1, 4, 4, 4, 4).mean((2, 4)).reshape(-1, 16) * 4


def _detail(thumbnails: np.ndarray) -> np.ndarray:
    detail = np.diff(thumbnails, 2, 1)[:, :, 1:-1] + np.diff(thumbnails, 2, 2)[:, 1:-1]
    return detail / np.linalg.norm(detail, axis=(1, 2), keepdims=True).clip(1e-12)


class _Index:
    def __init__(self, thumbnails: Sequence[np.ndarray]) -> None:
        self._thumbnails = np.stack(thumbnails)
        self._details, self._tree = _detail(self._thumbnails), KDTree(_coarse(self._thumbnails))

    def like(self, thumbnail: np.ndarray) -> list[int]:
        turned = np.stack([np.rot90(side, turns) for side in (thumbnail, thumbnail.T) for turns in range(4)])
        found: list[int] = []
        for own, near in zip(turned, self._tree.query_ball_point(_coarse(turned), _REACH), strict=True):
            if near:
                alike = (self._thumbnails[near] * own).sum((1, 2)) > _ALIKE
                alike &= (self._details[near] * _detail(own[None])).sum((1, 2)) > _DETAIL_ALIKE
                found += np.array(near)[alike].tolist()
        return sorted(found)


def find_duplicates(own: Mapping[Path, np.ndarray], others: Mapping[Path, np.ndarray]) -> list[tuple[Path, Path]]:
    """Each image of `own` whose thumbnail is like one of `others`, with that image."""
    if not (own and others):
        return []
    index, paths = _Index(list(others.values())), list(others)
    return [(path, paths[like[0]]) for path, thumbnail in own.items() if (like := index.like(thumbnail))]


def _first_joined(links: list[tuple[int, int]], count: int) -> np.ndarray:
    graph = coo_array((np.ones(len(links)), tuple(np.transpose(links))), shape=(count, count))
    _, first, groups = np.unique(connected_components(graph, directed=False)[1], True, True)
    return first[groups]


def _equal(keys: Sequence[Hashable]) -> list[tuple[int, int]]:
    last = {key: place for place, key in enumerate(keys)}
    return [(place, last[key]) for place, key in enumerate(keys)]


def group_copies(
    thumbnails: Sequence[np.ndarray | None], digests: Sequence[int], keys: Sequence[str] = ()
) -> list[int]:
    """For each image, the first that is joined to it by a chain of alike thumbnails, or equal pixels or keys."""
    same = _equal([(place,) if own is None else digests[place] for place, own in enumerate(thumbnails)])
    links = _equal([place if own is None else own.tobytes() for place, own in enumerate(thumbnails)])
    # Equal thumbnails are searched once, or a still video would take quadratic time.
    if shown := {place: own for _, place in links if (own := thumbnails[place]) is not None}:
        places, index = list(shown), _Index(list(shown.values()))
        links += [(place, places[other]) for place in places for other in index.like(shown[place])[:_MOST_LINKS]]
    groups, distinct = _first_joined(links, len(digests)), [*{place for _, place in same}]
    # So many alike are no copies: a fixed camera takes them, and they differ in what is to be found.
    most = min(max(_MOST_COPIES, len(distinct) / 10), 0.75 * len(distinct))
    are_copies = np.bincount(groups[distinct], minlength=len(digests))[groups] <= most
    return _first_joined([own for own in links if are_copies[own[0]]] + same + _equal(keys), len(digests)).tolist()
