"""Our PNGs, as two other libraries read them."""

import io

import cv2
import numpy as np
import pytest
from PIL import Image

from mmseg_vbll.runs.png import encode_png


@pytest.mark.parametrize("size", [(1, 1), (7, 301)])
def test_pillow_and_opencv_read_the_same_pixels(size):
    picture = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)[:, ::-1]
    encoded = encode_png(picture)
    Image.open(io.BytesIO(encoded)).verify()
    np.testing.assert_equal(np.asarray(Image.open(io.BytesIO(encoded))), picture)
    np.testing.assert_equal(cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR)[..., ::-1], picture)
