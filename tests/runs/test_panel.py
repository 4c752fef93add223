import io

import cv2
import matplotlib
import numpy as np
import pytest
from PIL import Image
from run_helpers import new_run, write_image

from mmseg_vbll.runs.panel import draw_panel, encode_png


def count(panel, colour):
    return (np.abs(panel.astype(int) - colour[:3]).max(2) <= 2).sum()


@pytest.mark.parametrize(("size", "classes"), [((60, 80), 2), ((900, 300), 150), ((500, 2000), 19)])
def test_a_class_is_outlined_over_the_image_and_a_tiny_epistemic_value_is_as_visible(size, classes):
    labels, image = np.zeros(size, int), np.zeros((*size, 3), np.uint8)
    labels[: size[0] // 2] = 1
    image[:, : size[1] // 2, 1] = 200
    maps = dict(labels=labels, total=0.1 * labels, aleatoric=0.1 * labels, epistemic=1e-5 * labels)
    names = ["$x^$ costs", *map(str, range(1, classes))]
    palette = [(0, 0, 255), *[(255, 0, 0)] * (classes - 1)]
    panel = draw_panel(image, maps, names, palette, dict(epistemic=1e-5))
    # Both halves of the image show through the class's tint, and its edge is a line across the tile.
    on_black, on_green = count(panel, (64, 0, 0)), count(panel, (64, 150, 0))
    assert on_black > 5000 and on_green == pytest.approx(on_black, rel=0.02)
    assert (panel == (255, 0, 0)).all(2).sum(1).max() == round(360 * size[1] / max(size))
    brightest = matplotlib.colormaps["viridis"](1.0, bytes=True)
    assert count(panel, brightest) == pytest.approx(on_black + on_green, rel=0.06)


@pytest.mark.parametrize(
    ("low", "high", "shown"), [(2, 42, (0, 255)), (245, 255, (175, 255)), (30, 200, (30, 200))]
)
def test_a_dim_or_pale_image_is_stretched_and_an_ordinary_one_is_not(low, high, shown, tmp_path):
    folder = new_run(tmp_path, ["a", "b"], [[0, 0, 0], [255, 0, 0]], outputs=["panels"])
    columns, zeros = np.tile(np.arange(360), (90, 1)), np.zeros((90, 360), np.float32)
    # The last third has no data, and its black must not count.
    picture = np.dstack([np.array([low, high, 0], np.uint8)[columns // 120]] * 3)
    arrays = dict(labels=0 * columns, total=zeros, confidence=1 - zeros)
    write_image(folder, "scene", arrays, picture, valid=columns < 240)
    folder.write_panel("scene", {})
    assert np.asarray(Image.open(tmp_path / "panels/scene.png"))[90, [80, 200], 0] == pytest.approx(shown, abs=1)


def test_a_tiny_image_takes_under_150_kb_and_its_panel_keeps_its_colours(tmp_path):
    rng = np.random.default_rng(0)

    def field(*channels):
        return cv2.resize(rng.random((12, 16, *channels), np.float32), (64, 48), interpolation=cv2.INTER_CUBIC)

    picture, palette = (255 * field(3).clip(0, 1)).astype(np.uint8), rng.integers(256, size=(12, 3)).tolist()
    arrays = {name: field() for name in ("total", "aleatoric", "epistemic", "confidence", "novelty")}
    arrays["labels"] = (np.arange(48)[:, None] // 16 * 4 + np.arange(64) // 16).astype(np.int16)
    folder = new_run(tmp_path, list("abcdefghijkl"), palette)
    write_image(folder, "a", arrays, picture)
    folder.write_panel("a", {})
    assert sum(path.stat().st_size for path in tmp_path.glob("*/a.*")) < 150_000
    np.testing.assert_equal(np.load(tmp_path / "maps/a.npz")["total"], arrays["total"])

    exact, path = draw_panel(picture, arrays, folder.spec.classes, palette, {}, True), tmp_path / "panels/a.png"
    stored = np.asarray(Image.open(path).convert("RGB"))
    np.testing.assert_equal(cv2.imread(str(path))[..., ::-1], stored)
    # A picture with colours from all over the RGB cube is the worst case.
    errors = np.abs(stored.astype(int) - exact).max(2)
    assert errors[0, 0] == 0 and errors.mean() < 12 and np.quantile(errors, 0.999) < 40


@pytest.mark.parametrize("size", [(1, 1), (7, 301)])
def test_pillow_and_opencv_read_the_same_pixels(size):
    picture = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)[:, ::-1]
    encoded = encode_png(picture)
    Image.open(io.BytesIO(encoded)).verify()
    np.testing.assert_equal(np.asarray(Image.open(io.BytesIO(encoded))), picture)
    np.testing.assert_equal(cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR)[..., ::-1], picture)
