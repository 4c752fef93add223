"""Files as people bring them. tifffile and OpenCV write and read what Pillow is checked against."""

import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from helpers import SHARED, save_image
from PIL import Image
from raster_helpers import read_image

from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.io.decoding import MAX_PIXELS
from mmseg_vbll.labels import MaskEncoding, read_mask
from mmseg_vbll.labels.mask_file import ImageInfo, read_aligned

RGB = np.random.default_rng(0).integers(0, 256, (9, 14, 3), dtype=np.uint8)
GREY = RGB[..., :1].repeat(3, 2)
LABELS = np.random.default_rng(1).integers(0, 3, (9, 14), dtype=np.uint8)
COLOURS = np.array([[0, 0, 0], [200, 30, 30], [255, 255, 255]], np.uint8)
needs_samples = pytest.mark.skipif(not (SHARED / "images").is_dir(), reason=f"no sample images in {SHARED}")


def labels_in(path, values=range(3), void=(255,)):
    return MaskEncoding.of(values, void, (), 255).apply(read_mask(path))


def with_palette(labels, colours):
    image = Image.fromarray(labels)
    image.putpalette(colours.ravel().tolist())
    return image


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("a b é.PNG", Image.fromarray(RGB), RGB),
        ("grey.bmp", Image.fromarray(RGB[..., 0]), GREY),
        ("grey_alpha.png", Image.fromarray(RGB[..., :2]), GREY),
        ("alpha.tif", Image.fromarray(np.dstack([RGB, LABELS])), RGB),
        ("palette.png", with_palette(LABELS, COLOURS), COLOURS[LABELS]),
        ("bits.png", Image.fromarray(LABELS > 0), COLOURS[2 * (LABELS > 0)]),
        ("cmyk.tiff", Image.fromarray(RGB).convert("CMYK"), RGB),
        ("photo.webp", Image.fromarray(RGB), RGB),
    ],
)
def test_every_colour_type_becomes_rgb(name, image, expected, tmp_path):
    image.save(tmp_path / name, lossless=True)
    assert np.array_equal(read_image(tmp_path / name), expected)


@pytest.mark.parametrize("colour", [False, True])
@pytest.mark.parametrize(
    ("name", "dtype", "step", "low"),
    [
        ("a.png", "u2", 16, 0),
        ("a.tif", "u2", 4, 90),
        ("a.tif", ">u2", 4, 0),
        ("a.tif", "f4", 0.01, -1),
        ("a.tif", "i2", 3, -300),
    ],
)
def test_deep_values_take_the_stated_scaling_and_no_other(name, dtype, step, low, colour, tmp_path):
    values, path = ((RGB if colour else RGB[..., 0]) * float(step) + low).astype(dtype), tmp_path / name
    if name == "a.png":
        cv2.imwrite(str(path), values[..., ::-1] if colour else values)
    else:
        tifffile.imwrite(path, values, photometric="rgb" if colour else None)
    assert np.array_equal(read_image(path, (low, low + 255 * step)), RGB if colour else GREY)
    with pytest.raises(DataError, match="nothing says how to scale"):
        read_image(path)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (RGB[..., 0] * np.uint16(257), "does not suit"),
        (RGB[..., 0] / np.float32(255), "does not suit"),
        (RGB[..., 0].astype(np.uint16), "does not suit"),
    ],
)
def test_values_of_another_scale_are_refused(values, cause, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", values)
    with pytest.raises(DataError, match=cause):
        read_image(tmp_path / "a.tif", (0, 4095))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_comes_out_as_opencv_shows_it(orientation, tmp_path):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(RGB).save(tmp_path / "a.jpg", exif=exif)
    assert (
        np.abs(read_image(tmp_path / "a.jpg") - cv2.imread(str(tmp_path / "a.jpg"))[..., ::-1].astype(int)).max()
        < 3
    )

    Image.fromarray(RGB).save(tmp_path / "a.png", exif=exif)
    expected = read_image(tmp_path / "a.png")
    for scale in (np.uint8(1), np.uint16(257)):
        for values, wanted in ((RGB, expected), (RGB[..., 0], expected[..., :1].repeat(3, 2))):
            tifffile.imwrite(tmp_path / "a.tif", values * scale, extratags=[(274, "H", 1, orientation)])
            assert np.array_equal(read_image(tmp_path / "a.tif"), wanted)
    save_image(RGB[..., 0], tmp_path / "mask.png")
    mask = read_aligned(ImageInfo("a", expected.shape[:2], orientation), tmp_path / "mask.png", "stored")
    assert np.array_equal(mask.codes, expected[..., 0])


def test_pages_and_bands_are_refused_but_a_thumbnail_is_no_page(tmp_path):
    tifffile.imwrite(tmp_path / "stack.tif", np.stack([RGB, RGB]).astype("f4"), photometric="rgb")
    Image.fromarray(RGB).save(tmp_path / "film.png", save_all=True, append_images=[Image.fromarray(GREY)])
    tifffile.imwrite(
        tmp_path / "bands.tif", np.dstack([RGB, RGB]), photometric="minisblack", planarconfig="contig"
    )
    for name, cause in (("stack.tif", "2 pages"), ("film.png", "2 pages"), ("bands.tif", "6 bands")):
        with pytest.raises(DataError, match=f"{name} has {cause}"):
            read_image(tmp_path / name)
    with tifffile.TiffWriter(tmp_path / "pyramid.tif", bigtiff=True) as file:
        file.write(RGB)
        file.write(RGB[::2, ::2], subfiletype=1)
    assert np.array_equal(read_image(tmp_path / "pyramid.tif"), RGB)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif", "a.webp", "a.bmp", "deep.png", "deep.tif"])
@pytest.mark.parametrize("share", [0, 0.02, 0.6])
@pytest.mark.filterwarnings("ignore:Corrupt EXIF|Truncated File")
def test_a_truncated_file_is_refused(name, share, tmp_path):
    path = tmp_path / name
    cv2.imwrite(str(path), np.tile(RGB, (5, 5, 1)) * (np.uint16(257) if "deep" in name else 1))
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(DataError, match=f"{name} cannot be read"):
        read_image(path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("side", "cause"), [(15_000, "truncated"), (16_000, "250 megapixels"), (60_000, "250 megapixels")]
)
def test_the_limit_on_pixels_is_taken_from_the_header(side, cause, tmp_path):
    """The file is a few bytes. Under the limit, reading gets as far as the missing pixels."""
    save_image(LABELS > 0, tmp_path / "a.png")
    data = (tmp_path / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    (tmp_path / "a.png").write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:50])
    assert MAX_PIXELS >= 200e6
    with pytest.raises(DataError, match=cause):
        read_image(tmp_path / "a.png")


@needs_samples
@pytest.mark.parametrize("path", sorted(SHARED.glob("images/*/*.*")), ids=lambda path: path.name)
def test_public_samples_read_as_opencv_reads_them(path):
    expected = cv2.imread(str(path))[..., ::-1].astype(int)
    assert np.abs(read_image(path) - expected).max() <= (3 if path.suffix == ".jpg" else 1)


@pytest.mark.parametrize(
    "image",
    [
        Image.fromarray(LABELS),
        with_palette(LABELS, COLOURS),
        Image.fromarray(LABELS.astype(np.uint16)),
        Image.fromarray(LABELS.astype(np.float32)),
        Image.fromarray(np.dstack([LABELS] * 3)),
        Image.fromarray(np.dstack([LABELS] * 3)).convert("RGBA"),
    ],
    ids=lambda image: image.mode,
)
def test_small_ids_are_read_in_any_form(image, tmp_path):
    path = tmp_path / ("a.tif" if image.mode == "F" else "a.png")
    image.save(path)
    assert np.array_equal(labels_in(path), LABELS)


def test_a_mask_of_one_bit_holds_0_and_1(tmp_path):
    save_image(LABELS > 0, tmp_path / "a.png")
    assert np.array_equal(labels_in(tmp_path / "a.png"), LABELS > 0)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_colours_are_read_through_the_palette_and_a_strange_one_is_counted(mode, tmp_path):
    # The palette image's indices run the other way.
    with_palette(2 - LABELS, COLOURS[::-1]).convert(mode).save(tmp_path / "a.png")
    assert np.array_equal(labels_in(tmp_path / "a.png", COLOURS, ()), LABELS)
    with pytest.raises(DataError, match=rf"a.png holds colour 200,30,30 \({(LABELS == 1).sum()} pixels\)"):
        labels_in(tmp_path / "a.png", COLOURS[::2], ())


@pytest.mark.parametrize("large", [256, 65535])
def test_a_large_value_is_honoured_or_refused_and_never_wraps(large, tmp_path):
    save_image(np.array([0, 1, large], np.uint16)[LABELS], tmp_path / "a.png")
    assert np.array_equal(labels_in(tmp_path / "a.png", [0, 1, large]), LABELS)
    assert np.array_equal(labels_in(tmp_path / "a.png", [0, 1], [large]) == 255, LABELS == 2)
    with pytest.raises(DataError, match=f"value {large}"):
        labels_in(tmp_path / "a.png")


def test_masks_that_cannot_be_trusted_are_refused(tmp_path):
    mask = Image.fromarray(LABELS)
    mask.save(tmp_path / "a.jpg")
    mask.save(tmp_path / "renamed.png", "JPEG")
    mask.save(tmp_path / "a.webp")
    mask.save(tmp_path / "a.tif", compression="jpeg")
    save_image(LABELS / np.float32(2), tmp_path / "soft.tif")
    save_image(np.dstack([0 * RGB, 255 * (LABELS > 0).astype(np.uint8)]), tmp_path / "alpha.png")
    causes = {"soft.tif": "not whole numbers", "alpha.png": "transparency"}
    for path in tmp_path.iterdir():
        with pytest.raises(DataError, match=f"{path.name} .*{causes.get(path.name, 'lossy')}"):
            labels_in(path)


def test_raw_cityscapes_ids_are_recognised_and_a_value_has_one_meaning(tmp_path):
    save_image(LABELS + 24, tmp_path / "a.png")
    with pytest.raises(DataError, match="raw Cityscapes ids"):
        labels_in(tmp_path / "a.png", range(19))
    with pytest.raises(ConfigError, match="two meanings"):
        MaskEncoding.of([0, 255], [255], (), 255)


def test_a_ppm_with_an_unusual_top_value_is_not_stretched(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 14 9 2\n" + LABELS.tobytes())
    (tmp_path / "a.ppm").write_bytes(b"P6 14 9 4095\n" + (RGB * np.uint16(16)).astype(">u2").tobytes())
    assert np.array_equal(labels_in(tmp_path / "a.pgm"), LABELS)
    assert np.array_equal(read_image(tmp_path / "a.ppm", (0, 4080)), RGB)
