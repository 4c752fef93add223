"""How a model's images and masks are read."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mmseg_vbll.errors import DataError
from mmseg_vbll.files.decoding import Decoded, decode
from mmseg_vbll.files.images import ValueRange, picture_of


@dataclass(frozen=True)
class InputImage:
    """An image, decoded once, and its mask.

    Attributes:
        picture: H×W×3 RGB bytes. None if only the config's own loader can scale the file.
        path: its file, unless it was given as an array.
        file: that file's stored values.
        mask: H×W labels, if it has a mask.
    """

    picture: np.ndarray | None
    path: Path | None = None
    file: Decoded | None = None
    mask: np.ndarray | None = None


@dataclass(frozen=True)
class DataSettings:
    """A model's classes, and how its images are scaled.

    Attributes:
        meta: mmseg's `dataset_meta`, with `classes` and `palette`. Empty for depth.
        value_range: black and white in images of more than 8 bits.
        custom_loader: whether the config loads images with a step of its own, which does its own scaling.
    """

    meta: Mapping[str, Any]
    value_range: ValueRange = None
    custom_loader: bool = False

    @property
    def classes(self) -> list[str]:
        return [str(name) for name in self.meta.get("classes") or ()]

    @property
    def palette(self) -> list[list[int]]:
        return [[int(value) for value in colour] for colour in self.meta.get("palette") or ()]

    def read(self, path: Path) -> InputImage:
        # Also for a custom loader, since OpenCV would fill in a truncated file, and drop later pages.
        file = decode(path)
        try:
            return InputImage(picture_of(file, self.value_range, path), path, file)
        except DataError:
            if not self.custom_loader:
                raise
            return InputImage(None, path, file)
