import numpy as np
import pytest
from PIL import Image

from mmseg_vbll.apis import Inferencer, predict
from mmseg_vbll.errors import DataError


@pytest.fixture(scope="module")
def model(trained):
    return Inferencer(trained.config, trained.checkpoint, value_range=(0, 4080))


def test_paths_arrays_and_lists_give_what_predict_writes(model, trained, data_root, tmp_path):
    path = data_root / "test/0.png"
    rgb = np.asarray(Image.open(path))
    predict(trained.config, trained.checkpoint, path, tmp_path, outputs=["maps", "labels"])
    expected = dict(np.load(tmp_path / "maps/0.npz"), labels=np.asarray(Image.open(tmp_path / "labels/0.png")))
    rgba = np.asarray(Image.open(path).convert("RGBA"))
    for maps in [model(rgb), model(path), *model([str(path), rgba, rgb * np.uint16(16)])]:
        np.testing.assert_equal(maps, expected)
    assert not np.array_equal(model(rgb[..., ::-1])["total"], expected["total"])
    assert model(rgb[:20, :, 0], probs=True)["probs"].shape == (len(model.classes), 20, 64)


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (np.zeros((3, 40, 40), np.uint8), "shape"),
        (np.zeros((2, 40, 40, 3), np.uint8), "in a list"),
        (np.full((40, 40, 4), 90, np.uint8), "has 4 bands"),
        (np.full((40, 40, 3), 0.5), "does not suit the range"),
        (Image.new("RGB", (40, 40)), "NumPy array"),
        ("absent.png", "absent.png cannot be read"),
    ],
)
def test_what_is_no_image_is_refused(image, cause, model):
    with pytest.raises(DataError, match=cause):
        model(image)
