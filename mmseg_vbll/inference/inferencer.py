"""Predict labels and maps as NumPy arrays, without writing files."""

from pathlib import Path
from typing import Any, overload

import numpy as np

from mmseg_vbll.errors import DataError
from mmseg_vbll.inference.arrays import to_arrays
from mmseg_vbll.inference.model import LoadedModel
from mmseg_vbll.inference.options import PredictOptions
from mmseg_vbll.io.decoded_image import DecodedImage, is_transparency
from mmseg_vbll.io.image_format import ImageFormat
from mmseg_vbll.objects.finding import find_objects
from mmseg_vbll.objects.locating import is_on_earth, locate
from mmseg_vbll.runs.block import mark_no_data

Picture = str | Path | np.ndarray
Maps = dict[str, Any]


def _as_file(image: object, image_format: ImageFormat) -> DecodedImage:
    if not isinstance(image, np.ndarray):
        raise DataError(f"A {type(image).__name__} is not an image. Give a path, or a NumPy array of RGB values.")
    has_bands = bool(image_format.band_numbers)
    # rasterio and torch put the channels first.
    channels_first = image.ndim == 3 and len(image) <= 16 < image.shape[2] != len(image_format.mean)
    if image.ndim not in (2, 3) or not image.size or channels_first:
        raise DataError(
            f"An array of shape {image.shape} is not an image. Give H×W or H×W×C, and several in a list."
        )
    # NumPy makes int64 of plain numbers, which are then more likely bytes than deep values.
    if image.dtype.kind not in "buif" or (image.dtype == np.int64 and not image_format.mean):
        raise DataError(f"An array of {image.dtype} is not an image. Give uint8 values.")
    values = np.ma.getdata(image)
    valid: Any = ~np.atleast_3d(np.ma.getmaskarray(image)).any(2) if np.ma.is_masked(image) else None
    if values.shape[2:] == (4,) and not has_bands and is_transparency(values[..., 3]):
        values = values[..., :3]
    return DecodedImage(values, valid=valid)


class Inferencer:
    """Loads a model once. `device` is by default a GPU, if there is one. The `options` are PredictOptions'.

    Attributes:
        classes: the name of each label.
    """

    def __init__(
        self, config: str | Path, checkpoint: str | Path, *, device: str | None = None, **options: Any
    ) -> None:
        self._model = LoadedModel.load(config, checkpoint, device, PredictOptions(**options))
        self.classes: list[str] = self._model.classes

    @overload
    def __call__(self, images: Picture, *, probs: bool = False) -> Maps: ...

    @overload
    def __call__(self, images: list | tuple, *, probs: bool = False) -> list[Maps]: ...

    def __call__(self, images: Picture | list | tuple, *, probs: bool = False) -> Maps | list[Maps]:
        """The H×W `labels` and maps of a file, or of an H×W×C array of **RGB** or bands; for a list, a list.

        Where there is no data, the maps are NaN and the label is 255, or 65535 for more than 255 classes.
        With the option `objects`, that key has a dict for each: its columns of objects.csv, and its `outline`.
        """
        sources = [
            Path(image) if isinstance(image, str | Path) else _as_file(image, self._model.image_format)
            for image in (images if isinstance(images, list | tuple) else [images])
        ]
        self._model.scaling.check(
            [source for source in sources if isinstance(source, Path)],
            [source.values.shape[:2] for source in sources if isinstance(source, DecodedImage)],
        )
        results = [self._predict(source, probs) for source in sources]
        return results if isinstance(images, list | tuple) else results[0]

    def _predict(self, image: Path | DecodedImage, probs: bool) -> Maps:
        source = self._model.open_image(image)
        (block,) = self._model.predict_blocks(source, *self._model.prepare(source), keep_logits=probs)
        valid = source.valid(block.rows, block.columns)
        result: Maps = mark_no_data(to_arrays(block, source.name, probs), valid, len(self.classes))
        if spec := self._model.objects:
            objects, grid = find_objects(result, spec, self._model.zoom(source)), source.grid()
            objects = locate(objects, grid, source.name) if grid and is_on_earth(grid) else objects
            result["objects"] = [
                found.as_row(number, spec.names)
                | dict(outline=found.outline, area_m2=found.area_m2, location=found.location)
                for number, found in enumerate(objects, 1)
            ]
        return result
