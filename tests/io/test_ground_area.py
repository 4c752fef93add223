import math

import pytest
from rasterio import CRS, Affine

from mmseg_vbll.io.geotiff import Grid
from mmseg_vbll.io.pixel_size import pixel_area

# On WGS 84 at 60° north, in metres: a degree of longitude and of latitude, and the northing in Web Mercator.
EAST, NORTH, MERCATOR = 55_800.0, 111_412.2, 6_378_137 * math.log(math.tan(math.radians(75)))


@pytest.mark.parametrize(
    ("crs", "transform", "area"),
    [
        (32633, Affine(10, 0, 400_000, 0, -10, 5e6), 100),
        (2263, Affine(10, 0, 1e6, 0, -10, 2e5), 100 * 0.3048**2),
        (4326, Affine(1e-4, 0, 10, 0, -1e-4, 60), 1e-8 * EAST * NORTH),
        (3857, Affine(10, 0, 1e6, 0, -10, MERCATOR), 100 * 0.5 * EAST * NORTH / (6_378_137 * math.pi / 180) ** 2),
    ],
)
def test_a_pixels_area_is_on_the_ground(crs, transform, area):
    assert pixel_area(Grid((20, 30), CRS.from_epsg(crs), transform)) == pytest.approx(area, rel=1e-3)


def test_a_world_file_alone_gives_no_area():
    assert pixel_area(Grid((20, 30), None, Affine.identity())) is None
