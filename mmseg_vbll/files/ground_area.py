"""How much ground a georeferenced image's pixels cover."""

from pathlib import Path

import numpy as np
from rasterio._err import CPLE_BaseError
from rasterio.warp import transform

from mmseg_vbll.files.decoding import is_georeferenced
from mmseg_vbll.files.geotiff import Grid, read_grid

# Equal-area, on the WGS 84 ellipsoid.
_EQUAL_AREA = "+proj=laea +datum=WGS84 +lon_0={} +lat_0={}"
_POINTS_A_SIDE = 16
# A projection that is this close, as UTM is, keeps its own figure, which is the one that a GIS shows.
_DISTORTION = 0.01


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
    own = abs(grid.transform.determinant) * unit**2
    return None if not np.isfinite(ground) else own if abs(own - ground) <= _DISTORTION * ground else ground


def pixel_size(path: Path) -> float | None:
    """The side in metres of a square with a pixel's ground area, if the image's header says."""
    area = pixel_area(read_grid(path)) if is_georeferenced(path) else None
    return area**0.5 if area else None
