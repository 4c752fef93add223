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
_MIN_CORRELATION = 0.995
# The same for their detail. Different images of a microscope or a sky may share a smooth shading.
_MIN_DETAIL_CORRELATION = 0.95
# The distance of two unit vectors with that correlation.
_SEARCH_RADIUS = (2 - 2 * _MIN_CORRELATION) ** 0.5
_MAX_LINKS, _MAX_COPIES = 32, 8

#: The indices of two images that belong to one group.
_Link = tuple[int, int]


def thumbnail_of(values: np.ndarray, valid: np.ndarray | None) -> np.ndarray | None:
    """Return one band of an image at 16×16, with mean 0 and length 1, or None for a flat image."""
    step, bands = max(min(values.shape[:2]) // 256, 1), np.atleast_3d(values)
    band = bands[::step, ::step, min(1, bands.shape[2] - 1)]
    if valid is not None:
        # A shared no-data corner would make any two scenes alike.
        known = valid[::step, ::step]
        band = np.where(known, band, band[known].mean() if known.any() else 0)
    small = cv2.resize(band.astype(np.float32), (_SIDE, _SIDE), interpolation=cv2.INTER_AREA).astype(float)
    length = np.linalg.norm(small - small.mean())
    return ((small - small.mean()) / length).astype(np.float32) if length > 1e-4 * np.abs(small).max() else None


def _pooled(thumbnails: np.ndarray) -> np.ndarray:
    """Pool N×16×16 to N×16, which a tree searches quickly. Pooling never lengthens a distance."""
    return thumbnails.reshape(-1, 4, 4, 4, 4).mean((2, 4)).reshape(-1, 16) * 4


def _detail(thumbnails: np.ndarray) -> np.ndarray:
    """Return each thumbnail's Laplacian, with length 1."""
    detail = np.diff(thumbnails, 2, 1)[:, :, 1:-1] + np.diff(thumbnails, 2, 2)[:, 1:-1]
    return detail / np.linalg.norm(detail, axis=(1, 2), keepdims=True).clip(1e-12)


class _ThumbnailIndex:
    def __init__(self, thumbnails: Sequence[np.ndarray]) -> None:
        self._thumbnails = np.stack(thumbnails)
        self._details, self._tree = _detail(self._thumbnails), KDTree(_pooled(self._thumbnails))

    def search(self, thumbnail: np.ndarray) -> list[int]:
        """Return the indices of the thumbnails that match this one, under any flip or quarter turn."""
        views = np.stack([np.rot90(side, turns) for side in (thumbnail, thumbnail.T) for turns in range(4)])
        matches: list[int] = []
        for view, near in zip(views, self._tree.query_ball_point(_pooled(views), _SEARCH_RADIUS), strict=True):
            if near:
                alike = (self._thumbnails[near] * view).sum((1, 2)) > _MIN_CORRELATION
                alike &= (self._details[near] * _detail(view[None])).sum((1, 2)) > _MIN_DETAIL_CORRELATION
                matches += np.array(near)[alike].tolist()
        return sorted(matches)


def find_duplicates(
    queries: Mapping[Path, np.ndarray], references: Mapping[Path, np.ndarray]
) -> list[tuple[Path, Path]]:
    """Pair each query image with the first reference that it matches, if any. Both map paths to thumbnails."""
    if not (queries and references):
        return []
    index, paths = _ThumbnailIndex(list(references.values())), list(references)
    return [(path, paths[hits[0]]) for path, thumbnail in queries.items() if (hits := index.search(thumbnail))]


def _components(links: list[_Link], count: int) -> np.ndarray:
    """Return, for each of `count` images, the first image that a chain of links joins it to."""
    graph = coo_array((np.ones(len(links)), tuple(np.transpose(links))), shape=(count, count))
    labels = connected_components(graph, directed=False)[1]
    _, first, groups = np.unique(labels, return_index=True, return_inverse=True)
    return first[groups]


def _link_equal(keys: Sequence[Hashable]) -> list[_Link]:
    """Link each index to the last one with the same key."""
    last = {key: index for index, key in enumerate(keys)}
    return [(index, last[key]) for index, key in enumerate(keys)]


def _link_alike(thumbnails: Sequence[np.ndarray | None]) -> list[_Link]:
    links = _link_equal([object() if small is None else small.tobytes() for small in thumbnails])
    # Equal thumbnails are searched once, or a still video would take quadratic time.
    if distinct := {last: small for _, last in links if (small := thumbnails[last]) is not None}:
        images, index = list(distinct), _ThumbnailIndex(list(distinct.values()))
        links += [(image, images[hit]) for image in images for hit in index.search(distinct[image])[:_MAX_LINKS]]
    return links


def group_copies(
    thumbnails: Sequence[np.ndarray | None], digests: Sequence[int], keys: Sequence[str] = ()
) -> list[int]:
    """Return, for each image, the index of its first copy, which may be itself.

    Copies have matching thumbnails, equal pixel `digests` or equal `keys`. Flat ones match only by key.
    """
    count = len(digests)
    identical = _link_equal([object() if thumbnails[index] is None else digests[index] for index in range(count)])
    alike = _link_alike(thumbnails)
    groups, distinct = _components(alike, count), list({last for _, last in identical})
    # A larger group holds no copies: a fixed camera took the images, and they differ in what is to be found.
    max_size = min(max(_MAX_COPIES, len(distinct) / 10), 0.75 * len(distinct))
    in_small_group = np.bincount(groups[distinct], minlength=count)[groups] <= max_size
    links = [link for link in alike if in_small_group[link[0]]] + identical + _link_equal(keys)
    return _components(links, count).tolist()
