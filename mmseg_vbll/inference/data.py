"""How a model's images and masks are read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.decoding import Decoded, decode
from mmseg_vbll.io.image_format import ImageFormat, Raster


@dataclass(frozen=True)
class InputImage:
    """An image, decoded once, and its mask.

    Attributes:
        raster: what the model takes. None if only the config's own loader can read the file.
        path: its file, unless it was given as an array.
        file: that file's stored values.
        mask: H×W labels, if it has a mask.
    """

    raster: Raster | None
    path: Path | None = None
    file: Decoded | None = None
    mask: np.ndarray | None = None

    @property
    def valid(self) -> np.ndarray | None:
        """H×W, false where there is no data. None if every pixel holds some."""
        return self.raster.valid if self.raster else None


@dataclass(frozen=True)
class DataSettings:
    """A model's classes, and how its images are scaled.

    Attributes:
        meta: mmseg's `dataset_meta`, with `classes` and `palette`. Empty for depth.
        image_format: which bands are read, and how they are scaled.
        custom_loader: whether the config loads images with a step of its own, which does its own scaling.
    """

    meta: Mapping[str, Any]
    image_format: ImageFormat = field(default_factory=ImageFormat)
    custom_loader: bool = False

    @property
    def classes(self) -> list[str]:
        return [str(name) for name in self.meta.get("classes") or ()]

    @property
    def palette(self) -> list[list[int]]:
        return [[int(value) for value in colour] for colour in self.meta.get("palette") or ()]

    def read(self, path: Path) -> InputImage:
        # Also for a custom loader, since OpenCV would fill in a truncated file, and drop later pages.
        return self.image_of(decode(path), path)

    def image_of(self, file: Decoded, path: Path | None = None) -> InputImage:
        try:
            return InputImage(self.image_format.read(file, path or "The array"), path, file)
        except DataError:
            if not self.custom_loader:
                raise
            return InputImage(None, path, file)

    def picture(self, image: InputImage) -> np.ndarray | None:
        """H×W×3 RGB bytes."""
        return self.image_format.picture(image.raster) if image.raster else None
