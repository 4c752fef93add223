"""Labels and maps as arrays, for a program."""

from collections.abc import Sequence
from pathlib import Path
from typing import overload

import numpy as np

from mmseg_vbll.errors import DataError
from mmseg_vbll.loading.model import Predictor
from mmseg_vbll.outputs.image_result import arrays_of

Picture = str | Path | np.ndarray
Maps = dict[str, np.ndarray]


def _checked(image: Picture) -> Path | np.ndarray:
    if isinstance(image, str | Path):
        return Path(image)
    if not isinstance(image, np.ndarray):
        raise DataError(f"A {type(image).__name__} is no image. Give a path, or a NumPy array of RGB values.")
    if image.ndim < 2 or image.shape[2:] not in ((), (1,), (3,), (4,)) or not image.size:
        raise DataError(f"An array of shape {image.shape} is no image. Give H×W or H×W×3, and several in a list.")
    # NumPy makes int64 of plain numbers, which are then more likely bytes than deep values.
    if image.dtype.kind not in "buif" or image.dtype == np.int64:
        raise DataError(f"An array of {image.dtype} is no image. Give uint8 values.")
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
        native_size: bool = False,
        value_range: Sequence[float] | None = None,
        bfloat16: bool = False,
        compiled: bool = False,
        device: str | None = None,
    ) -> None:
        self._predictor = Predictor(
            config,
            checkpoint,
            native_size=native_size,
            value_range=value_range,
            bfloat16=bfloat16,
            compiled=compiled,
            device=device,
        )
        self.classes: list[str] = list(self._predictor.model.dataset_meta.get("classes", ()))

    @overload
    def __call__(self, images: Picture, *, probs: bool = False) -> Maps: ...

    @overload
    def __call__(self, images: list | tuple, *, probs: bool = False) -> list[Maps]: ...

    def __call__(self, images: Picture | list | tuple, *, probs: bool = False) -> Maps | list[Maps]:
        """The H×W `labels` and maps of a file or of an **RGB** array; for a list of them, a list."""
        if isinstance(images, list | tuple):
            return [self(image, probs=probs) for image in images]
        return arrays_of(self._predictor.run(self._predictor.read(_checked(images)), probs), probs)
