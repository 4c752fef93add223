"""A TIFF that is read by window gives what decoding all of it gives."""

import resource
import signal

import numpy as np
import pytest
import rasterio
import tifffile
from raster_helpers import CRS, TRANSFORM, write_geotiff

from mmseg_vbll.errors import DataError
from mmseg_vbll.io import pixel_values, scene
from mmseg_vbll.io.decoding import decode
from mmseg_vbll.io.geotiff import Grid, geotiff_writer
from mmseg_vbll.io.image_format import ImageFormat
from mmseg_vbll.io.scene import SceneFile

SIZE = 70, 90
VALID = np.add.outer(*map(np.arange, SIZE)) >= 95
RGB = np.random.default_rng(0).integers(1, 256, (*SIZE, 3), np.uint8)
DEEP = np.random.default_rng(1).integers(1, 4000, (*SIZE, 5)).astype(np.int16)
PLAIN, BANDS = ImageFormat(), ImageFormat(bands=[5, 2], mean=[2000, 1900], std=[900, 1000])
TILED = dict(tiled=True, blockxsize=32, blockysize=32, compress="deflate")


def holed(values, fill):
    return np.where(VALID[..., None], values, fill).astype(values.dtype)


def with_mask_file(path):
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False), rasterio.open(write_geotiff(path, RGB), "r+") as file:
        file.write_mask(VALID)


def with_palette(path):
    with rasterio.open(write_geotiff(path, RGB[..., 0] * VALID, nodata=0), "r+") as file:
        file.write_colormap(1, {index: (index, 255 - index, 7) for index in range(256)})


CASES = dict(
    strips=(lambda path: tifffile.imwrite(path, RGB), PLAIN, False),
    no_data=(lambda path: write_geotiff(path, holed(RGB, 0), nodata=0, **TILED), PLAIN, True),
    mask=(lambda path: write_geotiff(path, RGB, valid=VALID), PLAIN, True),
    mask_file=(with_mask_file, PLAIN, True),
    palette=(with_palette, PLAIN, True),
    alpha=(lambda path: write_geotiff(path, np.dstack([RGB, VALID * np.uint8(255)])), PLAIN, True),
    alpha_band=(
        lambda path: write_geotiff(path, np.dstack([RGB, RGB[..., 0] * (RGB[..., 1] > 30)])),
        PLAIN,
        False,
    ),
    planar=(lambda path: write_geotiff(path, holed(DEEP, -9), nodata=-9, interleave="band", **TILED), BANDS, True),
    nan=(lambda path: write_geotiff(path, holed(DEEP.astype(np.float32), np.nan)), BANDS, True),
    offset=(
        lambda path: write_geotiff(path, DEEP + np.int16(1000), "abcde", band_tags=dict(offsets=-1000)),
        ImageFormat(mean=[2000, 1900], std=[900, 1000], band_tags=[dict(name="e"), dict(name="b")]),
        False,
    ),
    four_bits=(lambda path: write_geotiff(path, RGB % 16, nbits=4, nodata=0, valid=VALID), PLAIN, True),
    inverted=(
        lambda path: tifffile.imwrite(path, DEEP[..., 0].astype(">u2"), photometric="miniswhite"),
        ImageFormat((0, 4000)),
        False,
    ),
)


@pytest.mark.parametrize("case", CASES)
def test_windows_equal_the_whole(case, tmp_path, monkeypatch):
    monkeypatch.setattr(scene, "_PASS_BLOCK", (20, 50))
    monkeypatch.setattr(pixel_values, "_SAMPLE_PIXELS", 200)
    (write, image_format, has_holes), path = CASES[case], tmp_path / "a.tif"
    write(path)
    whole = image_format.read(decode(path), path)
    assert (whole.valid is not None) == has_holes
    with SceneFile.at(path).open(image_format) as opened:
        found = opened.part(slice(11, 70), slice(5, 61))
    np.testing.assert_equal(vars(found), vars(whole.part(slice(11, 70), slice(5, 61))))


def test_unsuitable_and_damaged_scenes_are_refused_before_any_window(tmp_path):
    path = write_geotiff(tmp_path / "a.tif", DEEP, **TILED)
    for image_format, cause in [(PLAIN, "has 5 bands"), (ImageFormat(bands=[1]), "nothing says how to scale")]:
        with pytest.raises(DataError, match=rf"a\.tif .*{cause}"), SceneFile.at(path).open(image_format):
            pass
    content = path.read_bytes()
    path.write_bytes(content[:2000] + bytes(9000) + content[11_000:])
    with pytest.raises(DataError, match=r"a\.tif cannot be read"), SceneFile.at(path).open(BANDS):
        pass
    path.write_bytes(content[:-900])
    with pytest.raises(DataError, match=r"a\.tif cannot be read.*cut short"):
        SceneFile.at(path)


@pytest.mark.parametrize("room", [50, 5000, 300_000])
def test_a_full_disk_leaves_no_geotiff(room, tmp_path):
    values = np.random.default_rng(0).random((300, 300), np.float32)
    grid, limits = Grid(values.shape, CRS, TRANSFORM), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    with pytest.raises(OSError, match=r"No space left.*a\.tif"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with geotiff_writer(tmp_path / "a.tif", grid, ["a"], values.dtype, np.nan) as write:
                write(0, 0, [values])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())
