"""Tell a mask's true values from those that smoothing or JPEG has left along its edges."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import cv2
import numpy as np
from scipy.spatial.distance import cdist

from mmseg_vbll.io.mask_values import Value, as_rgb
from mmseg_vbll.labels.mask_file import Mask, MaskContent

#: Values this far apart survive blurring and JPEG.
FAR = 64
# The side of a solid area. A 3×3 blur turns a thin line into a flat band of 3 pixels.
_SOLID = 5
# Fewer values than this are thin classes, such as the outlines of cells.
_LEAST_EDGE_VALUES = 3
_MOST_CLASSES = 255


def distances(values: Iterable[Value], others: Iterable[Value]) -> np.ndarray:
    """N×M root mean square differences of the channels. For numbers, that is their difference."""
    rows, columns = (np.array(list(map(as_rgb, some)), float).reshape(-1, 3) for some in (values, others))
    return cdist(rows, columns) / 3**0.5


def with_edges(mask: Mask) -> MaskContent:
    """The mask's content, with `solid` and `ramps` filled in."""
    values, codes = list(mask.content.counts), mask.codes
    if len(values) < 3 or max(max(as_rgb(value)) for value in values) < FAR:
        return replace(mask.content, solid=frozenset(values))
    across, down = codes[:, 1:] != codes[:, :-1], codes[1:] != codes[:-1]
    ramps, steps = np.zeros((2, *codes.shape), bool)
    ramps[:, 1:-1] = across[:, 1:] & across[:, :-1] & (codes[:, 2:] != codes[:, :-2])
    ramps[1:-1] |= down[1:] & down[:-1] & (codes[2:] != codes[:-2])
    steps[:, :-1] = across
    steps[:-1] |= down
    flat = cv2.dilate(steps.view(np.uint8), np.ones((_SOLID - 1,) * 2, np.uint8)) == 0
    return replace(mask.content, solid=frozenset(mask.count(codes[flat])), ramps=mask.count(codes[ramps]))


def _two_levels(pixels: Counter[Value], solid: Collection[Value], lossy: bool) -> list[Value] | None:
    """The two commonest far-apart values, if all solid areas are of those, apart from noise."""
    ranked = [value for value, _ in pixels.most_common()]
    second = next((v for v, gap in zip(ranked, distances(ranked[:1], ranked)[0], strict=True) if gap >= FAR), None)
    if second is None:
        return None
    levels = [ranked[0], second]
    near = distances(levels, ranked) <= distances(levels, levels).max() / 4
    if any(value in solid for value, close in zip(ranked, near.any(0), strict=True) if not close):
        return None
    # JPEG that was saved again as PNG shows as a little noise around both.
    noise = 1 - (pixels[levels[0]] + pixels[levels[1]]) / pixels.total()
    return levels if lossy or (near.sum(1).min() > _LEAST_EDGE_VALUES and noise < 0.1) else None


def true_values(masks: Sequence[MaskContent]) -> list[Value] | None:
    """The values that were drawn, if the masks have soft edges. Otherwise None."""
    pixels: Counter[Value] = Counter()
    ramps: Counter[Value] = Counter()
    for mask in masks:
        pixels.update(mask.counts)
        ramps.update(mask.ramps)
    solid, lossy = {value for mask in masks for value in mask.solid}, any(mask.lossy for mask in masks)
    if (levels := _two_levels(pixels, solid, lossy)) or lossy:
        return levels
    thin = sum(count for value, count in pixels.items() if value not in solid)
    # A line that was drawn has the same value on both sides, where an edge has two.
    true = [v for v, count in pixels.items() if v in solid or (4 * ramps[v] < count and 10 * count > thin)]
    edges = pixels.keys() - true
    if len(true) > _MOST_CLASSES:
        return None
    commonest = sorted(edges, key=pixels.__getitem__)[-1000:]
    if len(true) < 2 or len(edges) < _LEAST_EDGE_VALUES or distances(commonest, true).min(1).max() < FAR / 4:
        return None
    return true if 2 * sum(ramps[value] for value in edges) > sum(pixels[value] for value in edges) else None


def without_edges(mask: MaskContent, true: Collection[Value]) -> MaskContent:
    counts = {value: count for value, count in mask.counts.items() if value in true}
    return replace(mask, counts=counts, colours=mask.colours and {value: mask.colours[value] for value in counts})
