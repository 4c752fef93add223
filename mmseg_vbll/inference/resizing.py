"""Resize an image with antialiasing, all of it or a window at a time."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

# The source pixels that are held at a time.
_STRIP_PIXELS = 2**22


def scaled_size(size: Sequence[int], scale: Sequence[float]) -> tuple[int, int]:
    height, width = (max(int(side * factor + 0.5), 1) for side, factor in zip(size, scale, strict=True))
    return height, width


def _source_span(span: slice, source: int, target: int) -> tuple[slice, float, float]:
    """The source pixels that the cubic kernel reaches from `span`, and where its two ends lie among those."""
    start, stop, reach = span.start * source / target, span.stop * source / target, 2 * max(source / target, 1) + 1
    first = max(math.floor(start - reach), 0)
    return slice(first, min(math.ceil(stop + reach), source)), start - first, stop - first


def resized_part(
    read: Callable[[slice, slice], np.ndarray],
    size: Sequence[int],
    target: Sequence[int],
    rows: slice,
    columns: slice,
) -> np.ndarray:
    """Those rows and columns of an image that is resized from `size` to `target`, as h×w×C floats.

    `read` gives rows and columns of the image itself. Averaging over areas would be faster, but its blur varies
    from column to column, with a period of 10 at a scale of 0.9, and the maps would show that.
    """
    across, left, right = _source_span(columns, size[1], target[1])
    step = max(_STRIP_PIXELS * target[0] // (size[0] * (across.stop - across.start)), 1)
    strips: list[np.ndarray] = []
    for start in range(rows.start, rows.stop, step):
        shape = columns.stop - columns.start, min(step, rows.stop - start)
        down, top, bottom = _source_span(slice(start, start + shape[1]), size[0], target[0])
        bands = np.moveaxis(np.atleast_3d(read(down, across)), 2, 0)
        planes, box = (Image.fromarray(band.astype(np.float32)) for band in bands), (left, top, right, bottom)
        strips.append(
            np.dstack([np.asarray(plane.resize(shape, Image.Resampling.BICUBIC, box)) for plane in planes])
        )
    return np.concatenate(strips)


def resized(image: np.ndarray, scale: Sequence[float]) -> np.ndarray:
    """All of an H×W or H×W×C image."""
    size, target = image.shape[:2], scaled_size(image.shape[:2], scale)
    return resized_part(lambda *window: image[window], size, target, slice(0, target[0]), slice(0, target[1]))
