import matplotlib
import numpy as np
import pytest

from mmseg_vbll.visualization import draw_panel


def count(panel, colour):
    return (np.abs(panel.astype(int) - colour[:3]).max(2) <= 2).sum()


@pytest.mark.parametrize(("size", "classes"), [((60, 80), 2), ((900, 300), 150), ((500, 2000), 19)])
def test_a_tiny_epistemic_value_is_as_visible_as_the_class_under_it(size, classes):
    labels = np.zeros(size, int)
    labels[: size[0] // 2] = 1
    maps = dict(labels=labels, total=0.1 * labels, aleatoric=0.1 * labels, epistemic=1e-5 * labels)
    names = ["$x^$ costs", *map(str, range(1, classes))]
    palette = [(0, 0, 255), *[(255, 0, 0)] * (classes - 1)]
    panel = draw_panel(np.zeros((*size, 3), np.uint8), maps, names, palette, dict(epistemic=1e-5))
    brightest = matplotlib.colormaps["viridis"](1.0, bytes=True)
    assert count(panel, (255, 0, 0)) > 10_000
    assert count(panel, brightest) == pytest.approx(count(panel, (255, 0, 0)), rel=0.06)
