"""TIFFs as tifffile, OpenCV, Pillow and GDAL write them, with their bands and their missing pixels."""

import cv2
import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image
from raster_helpers import SIZE, TRANSFORM, VALID, read_image, write_geotiff

from mmseg_vbll.datasets import RandomBandJitter
from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.io import decoded_image
from mmseg_vbll.io.band_summary import summarise_bands
from mmseg_vbll.io.decoding import decode, is_georeferenced
from mmseg_vbll.io.geotiff import check_same_grid, read_grid
from mmseg_vbll.io.image_format import ImageFormat
from mmseg_vbll.labels import read_mask

BANDS = np.random.default_rng(0).integers(1, 255, (*SIZE, 13), dtype=np.uint8)
RGB, GREY = BANDS[..., :3], BANDS[..., 0]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tif"


def read(path, **settings):
    return ImageFormat(**settings).read(decode(path), path)


def unscaled(count, **settings):
    return dict(mean=[100.0] * count, std=[50.0] * count) | settings


@pytest.mark.parametrize("labels", [GREY > 99, GREY % 3, GREY % 3 * np.uint16(300)], ids=lambda a: str(a.dtype))
def test_a_white_is_zero_mask_holds_its_stored_values(labels, path):
    tifffile.imwrite(path, labels, photometric="miniswhite")
    assert np.array_equal(read_mask(path).codes, labels)


@pytest.mark.parametrize("step", [np.uint8(1), np.uint16(257)])
def test_a_white_is_zero_image_is_shown_as_it_says(step, path):
    tifffile.imwrite(path, (255 - GREY) * step, photometric="miniswhite")
    assert np.array_equal(read_image(path)[..., 0], GREY)


@pytest.mark.parametrize("photometric", [0, 1])
def test_a_fax_gives_a_mask_its_stored_bits(photometric, path):
    Image.fromarray(GREY > 99).save(path, compression="group4")
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages.first.tags["PhotometricInterpretation"].overwrite(photometric)
    assert np.array_equal(read_mask(path).codes, GREY > 99)
    assert np.array_equal(read_image(path), np.asarray(Image.open(path).convert("RGB")))


@pytest.mark.parametrize("dtype", ["i1", "u2", "i2", "u4", "i4", "i8", "f2", "f4", "f8"])
@pytest.mark.parametrize(("order", "compression"), [("<", None), (">", "lzw"), (">", "zlib")])
def test_every_number_type_keeps_its_values(dtype, order, compression, path):
    low = 0 if "u" in dtype else -128
    values = (GREY.astype(int) + low).astype(dtype)
    tifffile.imwrite(path, values, byteorder=order, compression=compression)
    assert np.array_equal(read_mask(path).codes, values)
    assert np.array_equal(read_image(path, (low, low + 255))[..., 0], GREY)


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("P", {}),
        ("1", {}),
        ("LA", {}),
        ("YCbCr", dict(compression="jpeg")),
        ("RGB", dict(compression="jpeg")),
        ("CMYK", dict(compression="tiff_lzw")),
        ("RGB", dict(compression="packbits")),
    ],
)
def test_what_pillow_reads_rightly_gives_its_pixels(mode, options, path):
    Image.fromarray(RGB).convert(mode).save(path, **options)
    assert np.array_equal(read_image(path), np.asarray(Image.open(path).convert("RGB")))


@pytest.mark.parametrize(
    ("values", "profile"),
    [
        (GREY % 16, dict(nbits=4)),
        (GREY % 16, dict(nbits=4, photometric="miniswhite")),
        (RGB, dict(compress="jpeg", interleave="band")),
        (RGB, dict(compress="jpeg", photometric="ycbcr", tiled=True)),
    ],
)
def test_gdals_packed_forms_give_the_pixels_that_pillow_does(values, profile, path):
    write_geotiff(path, values, **profile)
    assert np.array_equal(read_image(path), np.asarray(Image.open(path).convert("RGB")))


@pytest.mark.parametrize("step", [np.uint8(1), np.uint16(257)])
def test_rgba_from_opencv_is_read(step, path):
    cv2.imwrite(str(path), cv2.cvtColor(RGB * step, cv2.COLOR_RGB2BGRA))
    assert np.array_equal(read_image(path), RGB)


@pytest.mark.parametrize("options", [dict(imagej=True), dict(photometric="minisblack")])
def test_a_stack_behind_one_page_is_refused(options, path):
    tifffile.imwrite(path, BANDS.transpose(2, 0, 1)[:5], truncate=True, **options)
    with pytest.raises(DataError, match=r"a\.tif has 5 pages"):
        decode(path)


def test_the_size_limit_counts_bands(path, monkeypatch):
    monkeypatch.setattr(decoded_image, "MAX_PIXELS", GREY.size)
    assert decode(write_geotiff(path, BANDS[..., :4])).values.shape[:2] == SIZE
    with pytest.raises(DataError, match="the limit for 5 bands"):
        decode(write_geotiff(path, BANDS[..., :5]))


@pytest.mark.parametrize("hot", [None, 65535])
@pytest.mark.parametrize("step", [1, 16])
def test_few_bits_in_sixteen_are_never_nearly_black(step, hot, path):
    values = GREY * np.uint16(step)
    values[0, 0] = hot or values[0, 0]
    tifffile.imwrite(path, values)
    with pytest.raises(DataError, match="nothing says how to scale"):
        read_image(path)
    found = summarise_bands(decode(path), ImageFormat())[0].deep_range
    assert found == (step, 254 * step)
    assert np.abs(read_image(path, found)[1:, :, 0] - GREY[1:].astype(int)).max() <= 1


@pytest.mark.parametrize("how", ["tag", "option", "nan", "lowest", "mask", "alpha", "aux", "msk"])
def test_no_data_is_found_and_stays_out_of_the_range(how, path):
    values, settings = 185 + GREY.astype(np.uint16), {}
    holed = np.where(VALID, values, 65535).astype(np.uint16)
    if how in ("nan", "lowest"):
        marker = np.nan if how == "nan" else np.finfo("f4").min
        write_geotiff(path, np.where(VALID, values, marker).astype("f4"), nodata=None if how == "nan" else marker)
    elif how == "alpha":
        write_geotiff(path, np.dstack([holed, VALID * np.uint16(65535)]), alpha="yes")
    else:
        write_geotiff(path, holed, valid=VALID if how == "mask" else None, nodata=65535 if how == "tag" else None)
    if how == "option":
        settings = dict(no_data=65535)
    elif how == "aux":
        band = '<PAMRasterBand band="1"><NoDataValue>6.55350000000000E+04</NoDataValue></PAMRasterBand>'
        path.with_name("a.tif.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>")
    elif how == "msk":
        with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False), rasterio.open(path, "r+") as file:
            file.write_mask(VALID)
    assert summarise_bands(decode(path), ImageFormat(**settings))[0].deep_range == (186, 439)
    raster = read(path, value_range=(185, 440), **settings)
    assert np.array_equal(raster.valid, VALID) and np.array_equal(raster.values[VALID, 0], GREY[VALID])


def test_the_tiles_that_a_sparse_file_leaves_out_have_no_data(path, caplog):
    lowest, tiling = np.finfo("f4").min, dict(tiled=True, blockxsize=16, blockysize=16, sparse_ok=True)
    values = GREY.astype("f4")
    values[:16, :32] = lowest
    write_geotiff(path, values, nodata=lowest, **tiling)
    assert np.array_equal(read(path, **unscaled(1)).valid, values > 0) and "tifffile" not in caplog.text


def test_one_dark_band_is_data_and_one_missing_band_is_not(path):
    values = (BANDS[..., :5] * VALID[..., None]).astype(np.int16)
    values[-1, -1, 2], values[-1, -2, 3] = 0, -1
    assert np.array_equal(read(write_geotiff(path, values, nodata=0), **unscaled(5)).valid, VALID)
    assert np.argwhere(~read(write_geotiff(path, values, nodata=-1), **unscaled(5)).valid).tolist() == [[39, 46]]
    assert read(path, **unscaled(2, bands=[1, 5])).valid is None


@pytest.mark.parametrize("count", [1, 2, 3, 4, 13])
@pytest.mark.parametrize(("dtype", "interleave"), [("u1", "pixel"), ("i2", "band"), ("f4", "pixel")])
def test_every_band_is_standardised(count, dtype, interleave, path):
    """GDAL calls the fourth of four bytes alpha."""
    write_geotiff(path, BANDS[..., :count].astype(dtype), interleave=interleave, tiled=True, compress="deflate")
    raster = read(path, **unscaled(count))
    assert raster.valid is None
    np.testing.assert_allclose(50 * raster.values + 100, BANDS[..., :count], atol=1e-4)


def test_bands_are_chosen_by_number_and_three_are_shown(path):
    write_geotiff(path, BANDS)
    assert np.array_equal(read(path, bands=[4, 3, 2]).values, BANDS[..., [3, 2, 1]])
    # The bands span 1 to 254, so a picture that is stretched over them has nearly the stored bytes.
    own = ImageFormat(bands=[9, 2, 5, 7], mean=[128] * 4, std=[51] * 4, picture_bands=[5, 7, 9])
    for image_format, shown in ((own, [4, 6, 8]), (own.changed(bands=[1, 2, 3, 4]), [2, 3, 0])):
        picture = image_format.picture(image_format.read(decode(path), path))
        assert np.abs(picture - BANDS[..., shown].astype(int)).max() <= 4


@pytest.mark.parametrize(
    ("values", "settings", "cause"),
    [
        (BANDS, {}, "has 13 bands, but the model takes grey or RGB"),
        (BANDS, unscaled(6), "has 13 bands, but the model's images have 6"),
        (BANDS, unscaled(2, bands=[1, 2], band_count=6), "images have 6"),
        (RGB, dict(bands=[5]), "no band 5"),
        (RGB / np.float32(255), unscaled(3), "units of the training images"),
        (RGB * np.uint16(257), unscaled(3), "units of the training images"),
        (RGB, unscaled(3, mean=[900] * 3, std=[400] * 3), "units of the training images"),
    ],
)
def test_other_bands_and_other_units_are_refused(values, settings, cause, path):
    with pytest.raises(DataError, match=cause):
        read(write_geotiff(path, values), **settings)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (dict(bands=[0, 1, 2]), "from 1"),
        (unscaled(3, bands=[1, 2]), "Give 3"),
        (unscaled(3, std=[1, 0, 1]), "positive"),
        (unscaled(3, value_range=(0, 1)), "Leave out the value range"),
        (unscaled(3, picture_bands=[1, 2, 4]), "Choose from 1 2 3"),
    ],
)
def test_settings_that_disagree_are_refused(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        ImageFormat(**settings)


def test_jitter_moves_the_bands_nearly_together():
    np.random.seed(0)
    shifts = np.array([RandomBandJitter()(dict(img=np.zeros((1, 1, 7), "f4")))["img"].ravel() for _ in range(50)])
    assert shifts.std(0).min() > 0.08 and 0.05 < np.ptp(shifts, axis=1).max() <= 0.1


@pytest.mark.parametrize(
    ("profile", "cause"),
    [
        (dict(transform=rasterio.Affine(0.5, 0, 330_000.005, 0, -0.5, 2_780_000)), None),
        (dict(crs="+proj=utm +zone=40 +datum=WGS84 +units=m +no_defs"), None),
        (dict(transform=rasterio.Affine(0.5, 0, 330_000, 0, -0.5, 2_779_999.75)), "up to 0.5 pixels away"),
        (dict(transform=rasterio.Affine(1, 0, 330_000, 0, -1, 2_780_000)), "up to 48 pixels away"),
        (dict(crs="EPSG:32641"), "its CRS is EPSG:32641"),
    ],
)
def test_a_mask_must_lie_on_its_images_grid(profile, cause, path):
    files = write_geotiff(path, RGB), write_geotiff(path.with_name("mask.tif"), GREY, **profile)
    if cause is None:
        check_same_grid(*files)
        return
    with pytest.raises(DataError, match=f"mask.tif lies on another grid.*{cause}"):
        check_same_grid(*files)


def test_a_world_file_locates_an_image_and_statistics_do_not(tmp_path):
    Image.fromarray(RGB).save(path := tmp_path / "a.png")
    (tmp_path / "a.png.aux.xml").write_text('<PAMDataset><PAMRasterBand band="1"/></PAMDataset>')
    assert not is_georeferenced(path) and not decode(path).georeferenced
    (tmp_path / "a.pgw").write_text("0.5\n0\n0\n-0.5\n330000.25\n2779999.75\n")
    assert is_georeferenced(path) and decode(path).georeferenced and read_grid(path).transform == TRANSFORM
