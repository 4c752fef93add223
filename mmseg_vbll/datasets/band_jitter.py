"""Brightness and contrast augmentation for any number of bands."""

from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform
from mmseg.registry import TRANSFORMS

from mmseg_vbll.errors import ConfigError


@TRANSFORMS.register_module()
class RandomBandJitter(BaseTransform):
    """Stands in for PhotoMetricDistortion, which takes three bytes a pixel, on standardised bands.

    Args:
        shared: the most by which all bands together are scaled, and shifted in standard deviations.
        separate: the same for each band alone. Keep it small where the ratios of bands tell classes apart.
    """

    def __init__(self, shared: float = 0.2, separate: float = 0.05) -> None:
        self.shared, self.separate = shared, separate

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        # OpenCV's resizing drops the axis of a single band.
        image = np.atleast_3d(results["img"])
        if image.dtype.kind != "f":
            raise ConfigError("RandomBandJitter needs standardised bands. Give LoadScaledImage a mean and a std.")
        together, apart = np.random.uniform(-1, 1, (2, 1)), np.random.uniform(-1, 1, (2, image.shape[2]))
        gain, shift = (self.shared * together + self.separate * apart).astype(np.float32)
        return results | dict(img=image * (1 + gain) + shift)
