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
    assert folder.write_panel("scene", {})[90, [80, 200], 0] == pytest.approx(shown, abs=1)


@pytest.mark.parametrize("size", [(1, 1), (7, 301)])
def test_pillow_and_opencv_read_the_same_pixels(size):
    picture = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)[:, ::-1]
    encoded = encode_png(picture)
    Image.open(io.BytesIO(encoded)).verify()
    np.testing.assert_equal(np.asarray(Image.open(io.BytesIO(encoded))), picture)
    np.testing.assert_equal(cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR)[..., ::-1], picture)
