import numpy as np
import pytest

from mmseg_vbll.apis import demo
from mmseg_vbll.datasets.demo_scenes import GRASS, PAVEMENT, draw_scene
from mmseg_vbll.errors import DataError


def test_scenes_have_coin_toss_labels_and_an_animal_only_when_asked():
    rng = np.random.default_rng(0)
    for with_animal in (False, True) * 10:
        scene = draw_scene(rng, with_animal)
        assert set(scene.labels[scene.ambiguous]) == {GRASS, PAVEMENT}
        assert np.array_equal(scene.labels == 255, scene.unseen)
        assert scene.unseen.any() == with_animal


def test_the_demo_leaves_other_peoples_folders_alone(tmp_path):
    (tmp_path / "config.py").write_text("mine")
    with pytest.raises(DataError, match="Choose another folder"):
        demo(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
