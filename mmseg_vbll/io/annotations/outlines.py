"""Polygons for labelling tools. A ring is N×2: x and y, without the first point again at the end."""

import math
from collections.abc import Callable, Iterator, Sequence

import cv2
import numpy as np
from scipy import ndimage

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
    edges, parts = near_edges(exact), cv2.connectedComponents(exact)[0]
    for tolerance in _TOLERANCES:
        fewer = [cv2.approxPolyDP(ring.astype(np.float32), tolerance, True)[:, 0] for ring in rings]
        fewer = [new if len(new) > 2 else old for new, old in zip(fewer, rings, strict=True)]
        changed = (drawn := draw(fewer)) != exact
        is_close = changed.sum() <= _MOST_CHANGED * pixels and edges[changed].all()
        if is_close and cv2.connectedComponents(drawn)[0] == parts:
            return fewer
    return list(rings)


def joined(rings: Sequence[np.ndarray]) -> np.ndarray:
    """One ring, for formats with no holes. A slit leads from the first past the others, and back the same way."""
    first, *others = rings
    if not others:
        return first
    # Band by band, so that the slit is short.
    band = math.sqrt(np.ptp(first, axis=0).prod() / len(others)) + 1
    others.sort(key=lambda ring: (ring[0, 1] // band, ring[0, 0]))
    start = int(np.square(first - others[0][0]).sum(1).argmin())
    way_out = [np.vstack([ring, ring[:1]]) for ring in others]
    return np.vstack([first[: start + 1], *way_out, *(ring[:1] for ring in others[-2::-1]), first[start:]])
