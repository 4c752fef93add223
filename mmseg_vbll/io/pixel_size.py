"""How much ground an image's pixels cover, and the record of a training set's scale that checkpoints keep."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from rasterio._err import CPLE_BaseError
from rasterio.warp import transform

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.decoding import is_georeferenced, upright_size
from mmseg_vbll.io.geotiff import Grid, read_grid

# Equal-area, on the WGS 84 ellipsoid.
_EQUAL_AREA = "+proj=laea +datum=WGS84 +lon_0={} +lat_0={}"
_POINTS_A_SIDE = 16
# A projection that is this close, as UTM is, keeps its own figure, which is the one that a GIS shows.
_DISTORTION = 0.01
SCALE_VERSION = 1
# Every checkpoint gets a record, so a large training set is sampled.
_MOST_IMAGES = 500


def pixel_area(grid: Grid) -> float | None:
    """A pixel's mean area in square metres. None without a transform and a CRS that lies on the Earth."""
    if grid.transform is None or not (grid.crs and (grid.crs.is_projected or grid.crs.is_geographic)):
        return None
    (height, width), steps = grid.size, np.arange(4 * _POINTS_A_SIDE) / _POINTS_A_SIDE
    columns, rows = (np.interp(steps, range(5), corners) for corners in ((0, 1, 1, 0, 0), (0, 0, 1, 1, 0)))
    outline = np.reshape(grid.transform, (3, 3))[:2] @ [columns * width, rows * height, np.ones_like(steps)]
    try:
        (longitude,), (latitude,) = transform(grid.crs, "EPSG:4326", *outline.mean(1, keepdims=True))
        x, y = np.array(transform(grid.crs, _EQUAL_AREA.format(longitude, latitude), *outline))
    except (CPLE_BaseError, ValueError):  # The image lies outside the projection's domain.
        return None
    ground = abs(float(x @ np.roll(y, 1) - y @ np.roll(x, 1))) / 2 / (height * width)
    unit = grid.crs.linear_units_factor[1] if grid.crs.is_projected else 0
    projected = abs(grid.transform.determinant) * unit**2
    if not np.isfinite(ground):
        return None
    return projected if abs(projected - ground) <= _DISTORTION * ground else ground


def pixel_sides(path: Path) -> tuple[float, float] | None:
    """A pixel's height and width on the ground in metres, if the header says."""
    if not (is_georeferenced(path) and (area := pixel_area(grid := read_grid(path)))):
        return None
    steps, (height, width) = grid.transform, grid.size
    # A degree of longitude is shorter than one of latitude: by half at 60°.
    latitude = steps.f + (steps.d * width + steps.e * height) / 2
    east = math.cos(math.radians(latitude)) if grid.crs.is_geographic else 1
    stretch = math.sqrt(math.hypot(east * steps.b, steps.e) / math.hypot(east * steps.a, steps.d))
    return area**0.5 * stretch, area**0.5 / stretch


def scale_record(images: Sequence[Path]) -> dict[str, Any] | None:
    """The least, median and greatest of the images' `sides` (short, long) and of their `pixel_sides`."""
    sides: list[Sequence[float]] = []
    pixels: list[Sequence[float]] = []
    for path in images[:: len(images) // _MOST_IMAGES + 1]:
        # A config's own loader may read files that we cannot.
        with suppress(DataError):
            sides.append(sorted(upright_size(Path(path))))
            pixels += filter(None, [pixel_sides(Path(path))])
    samples = dict(sides=sides, pixel_sides=pixels if 2 * len(pixels) > len(sides) else [])
    spreads = {
        name: np.quantile(values, (0, 0.5, 1), axis=0).tolist() for name, values in samples.items() if values
    }
    return dict(version=SCALE_VERSION, **spreads) if spreads else None
