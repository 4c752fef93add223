"""The sizes of a model's training images and of their pixels on the ground, from the files' headers."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from mmseg_vbll.errors import DataError
from mmseg_vbll.files.decoding import upright_size
from mmseg_vbll.files.geotiff import read_grid
from mmseg_vbll.files.ground_area import pixel_size

SCALE_VERSION = 1
# Every checkpoint gets a record, so a large training set is sampled.
_MOST_IMAGES = 500


def pixel_sides(path: Path) -> tuple[float, float] | None:
    """A pixel's height and width on the ground in metres, if the header says."""
    if not (side := pixel_size(path)):
        return None
    grid = read_grid(path)
    steps, (height, width) = grid.transform, grid.size
    # A degree of longitude is shorter than one of latitude: by half at 60°.
    latitude = steps.f + (steps.d * width + steps.e * height) / 2
    east = math.cos(math.radians(latitude)) if grid.crs.is_geographic else 1
    stretch = math.sqrt(math.hypot(east * steps.b, steps.e) / math.hypot(east * steps.a, steps.d))
    return side * stretch, side / stretch


def scale_record(images: Sequence[Path]) -> dict[str, Any] | None:
    """The least, median and greatest of the images' `sides` (short, long) and of their `pixel_sides`."""
    sides: list[Sequence[float]] = []
    pixels: list[Sequence[float]] = []
    for path in images[:: len(images) // _MOST_IMAGES + 1]:
        # A config's own loader may read files that we cannot.
        with suppress(DataError):
            sides.append(sorted(upright_size(Path(path))))
            pixels += filter(None, [pixel_sides(Path(path))])
    found = dict(sides=sides, pixel_sides=pixels if 2 * len(pixels) > len(sides) else [])
    spreads = {name: np.quantile(values, (0, 0.5, 1), axis=0).tolist() for name, values in found.items() if values}
    return dict(version=SCALE_VERSION, **spreads) if spreads else None
