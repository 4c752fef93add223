"""Polygons for labelling tools. A ring is N×2: x and y, without the first point again at the end."""

from collections.abc import Callable, Iterator, Sequence

import cv2
import numpy as np
from scipy import ndimage, spatial

from mmseg_vbll.io.annotations.shapes import Patch

# In pixels, from the coarsest.
_TOLERANCES = (2, 1.4, 1, 0.7, 0.5, 0.3)
# Simplifying may change this share of an object's pixels. `is_retraced` allows a little more.
_MOST_CHANGED = 0.04
_MARGIN = 2


def object_patches(numbers: np.ndarray) -> Iterator[Patch]:
    """Each object of H×W `numbers`, with an empty margin, which may reach beyond the image."""
    for number, box in enumerate(ndimage.find_objects(numbers), 1):
        if box:
            yield Patch(box[0].start - _MARGIN, box[1].start - _MARGIN, np.pad(numbers[box] == number, _MARGIN))


def near_edges(labels: np.ndarray) -> np.ndarray:
    """The pixels within two of another label, or of the image's side."""
    edges = cv2.morphologyEx(labels, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8)) > 0
    edges[:2] = edges[-2:] = edges[:, :2] = edges[:, -2:] = True
    return edges


def simplified(rings: Sequence[np.ndarray], draw: Callable[..., np.ndarray], pixels: int) -> list[np.ndarray]:
    """An object's rings with few vertices. `draw` gives the mask, as bytes, that a tool would make of rings."""
    exact = draw(rings)
    edges = near_edges(exact)
    for tolerance in _TOLERANCES:
        fewer = [cv2.approxPolyDP(ring.astype(np.float32), tolerance, True)[:, 0] for ring in rings]
        fewer = [new if len(new) > 2 else old for new, old in zip(fewer, rings, strict=True)]
        changed = draw(fewer) != exact
        if changed.sum() <= _MOST_CHANGED * pixels and edges[changed].all():
            return fewer
    return list(rings)


def joined(rings: Sequence[np.ndarray]) -> np.ndarray:
    """One ring, for formats with no holes. It goes from the first to each of the others and back the same way."""
    first, *others = rings
    if not others:
        return first
    tree, detours = spatial.KDTree(first), []
    for ring in others:
        distances, nearest = tree.query(ring)
        start = int(distances.argmin())
        detours.append((nearest[start], np.vstack([first[nearest[start]], ring[start:], ring[: start + 1]])))
    places = np.concatenate([np.full(len(points), place) for place, points in detours])
    return np.insert(first, places, np.vstack([points for _, points in detours]), axis=0)
