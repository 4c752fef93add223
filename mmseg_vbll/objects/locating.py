"""Put a georeferenced image's objects on the ground."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import shapely
from rasterio import transform, warp
from rasterio._err import CPLE_BaseError

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.geotiff import TILE, Grid
from mmseg_vbll.io.pixel_size import pixel_area
from mmseg_vbll.objects.finding import FoundObject

# A pixel's area changes with the latitude, so it is measured in up to this many cells along each side.
_CELLS = 32
# Nine decimals of a degree are a tenth of a millimetre.
_DECIMALS = 9
_OBJECTS_AT_ONCE = 1024


def _in_degrees(objects: Sequence[FoundObject], grid: Grid) -> np.ndarray:
    """As RFC 7946 has them: on WGS 84, anticlockwise, and cut at the antimeridian."""
    # A straight side would bend, and so gets more vertices.
    outlines = shapely.segmentize([found.outline for found in objects], TILE)
    columns, rows = shapely.get_coordinates(outlines).T
    places = transform.xy(grid.transform or grid.gcps or grid.rpcs, rows, columns, offset="ul")
    projected = shapely.set_coordinates(outlines, np.column_stack(places))
    crs = grid.crs if grid.transform or grid.gcps else "EPSG:4326"
    located = warp.transform_geom(crs, "EPSG:4326", list(projected), precision=_DECIMALS)
    return shapely.orient_polygons(list(map(shapely.geometry.shape, located)))


def is_on_earth(grid: Grid) -> bool:
    """False with a world file alone, or with a CRS such as a microscope's."""
    has_crs = grid.crs and (grid.crs.is_projected or grid.crs.is_geographic)
    return bool(has_crs if grid.transform or grid.gcps else grid.rpcs)


def locate(objects: Sequence[FoundObject], grid: Grid, source: str) -> list[FoundObject]:
    """The objects with their `area_m2` and `location`, on a grid that `is_on_earth`."""
    side = max(math.ceil(max(grid.size) / _CELLS), TILE)

    @functools.cache
    def area_in(column: int, row: int) -> float | None:
        return pixel_area(grid.part(*(slice(at * side, (at + 1) * side) for at in (row, column))))

    located = []
    for start in range(0, len(objects), _OBJECTS_AT_ONCE):
        some = objects[start : start + _OBJECTS_AT_ONCE]
        try:
            locations = _in_degrees(some, grid)
        except CPLE_BaseError as error:
            raise DataError(f"{source} lies where its CRS has no longitude ({error}). Correct its CRS.") from error
        for found, location in zip(some, locations, strict=True):
            area = area_in(*(int(value // side) for value in found.centre))
            located.append(replace(found, area_m2=area and area * found.pixels, location=location))
    return located
