"""Predict labels and maps as NumPy arrays, without writing files."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import overload

import numpy as np

from mmseg_vbll.errors import DataError
from mmseg_vbll.files.decoded import Decoded
from mmseg_vbll.loading.data import InputImage
from mmseg_vbll.loading.model import LoadedModel
from mmseg_vbll.models.samples import arrays_of

Picture = str | Path | np.ndarray
Maps = dict[str, np.ndarray]


def _checked(image: object) -> np.ndarray:
    if not isinstance(image, np.ndarray):
        raise DataError(f"A {type(image).__name__} is not an image. Give a path, or a NumPy array of RGB values.")
    if image.ndim < 2 or image.shape[2:] not in ((), (1,), (3,), (4,)) or not image.size:
        raise DataError(
            f"An array of shape {image.shape} is not an image. Give H×W or H×W×3, and several in a list."
        )
    # NumPy makes int64 of plain numbers, which are then more likely bytes than deep values.
    if image.dtype.kind not in "buif" or image.dtype == np.int64:
        raise DataError(f"An array of {image.dtype} is not an image. Give uint8 values.")
    return image if image.ndim == 2 else image[..., 0] if image.shape[2] == 1 else image[..., :3]


class Inferencer:
    """Loads a model once. Its options are those of `predict`.

    Attributes:
        classes: the name of each label.
    """

    def __init__(
        self,
        config: str | Path,
        checkpoint: str | Path,
        *,
        maps: Collection[str] = (),
        native_size: bool = False,
        value_range: Sequence[float] | None = None,
        bfloat16: bool = False,
        compiled: bool = False,
        device: str | None = None,
    ) -> None:
        self._model = LoadedModel.load(
            config,
            checkpoint,
            maps=maps,
            native_size=native_size,
            value_range=value_range,
            bfloat16=bfloat16,
            compiled=compiled,
            device=device,
        )
        self.classes: list[str] = self._model.data.classes

    @overload
    def __call__(self, images: Picture, *, probs: bool = False) -> Maps: ...

    @overload
    def __call__(self, images: list | tuple, *, probs: bool = False) -> list[Maps]: ...

    def __call__(self, images: Picture | list | tuple, *, probs: bool = False) -> Maps | list[Maps]:
        """The H×W `labels` and maps of a file or of an **RGB** array; for a list of them, a list."""
        if isinstance(images, list | tuple):
            return [self(image, probs=probs) for image in images]
        if isinstance(images, str | Path):
            image = self._model.data.read(Path(images))
        else:
            image = InputImage(self._model.data.image_format.read(Decoded(_checked(images)), "The array"))
        packed = self._model.pipeline(image)
        del image
        return arrays_of(self._model.predict(packed, probs), probs)
