"""Run a config's test pipeline on an image that is already decoded."""

from typing import Any

import cv2
import mmcv
import numpy as np
import torch
from mmcv.transforms import LoadImageFromFile, Pad
from mmengine import Config
from mmengine.dataset import Compose
from mmengine.structures import PixelData

from mmseg_vbll.compat.configs import type_name
from mmseg_vbll.datasets.settings import is_mask_step, testing_steps
from mmseg_vbll.datasets.transforms import as_loaded, image_loader, with_our_loaders
from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.inference.data import InputImage
from mmseg_vbll.inference.resizing import resized
from mmseg_vbll.inference.scaling import UNSCALED, Scale
from mmseg_vbll.io.image_format import ImageFormat, Raster
from mmseg_vbll.models.tiling.geometry import check_geometry


def _rescales(step: dict[str, Any]) -> bool:
    # ResizeToMultiple only rounds the size up to one that the backbone accepts.
    return "Resize" in str(step["type"]) and not str(step["type"]).endswith("ResizeToMultiple")


def _load_array(loader: LoadImageFromFile, values: np.ndarray) -> dict[str, Any]:
    """What a stock loader with options, such as `color_type='grayscale'`, gives for a file of these RGB values."""
    kind = ".png" if values.dtype in (np.uint8, np.uint16) else ".tiff"
    content = cv2.imencode(kind, np.atleast_3d(values)[..., ::-1])[1].tobytes()
    image = mmcv.imfrombytes(content, loader.color_type, backend=loader.imdecode_backend)
    image = image.astype(np.float32) if loader.to_float32 else image
    return dict(img=image, img_shape=image.shape[:2], ori_shape=image.shape[:2])


class ImagePipeline:
    """The test pipeline without its mask steps. The options are those of `predict`.

    Attributes:
        steps: the settings of the steps.
        loader: the first step, and `transforms` the others.
        scaled_before: which of `transforms` follows the resizing to an image's scale.
        image_format: the config's, changed by `reading`.
        reading: those of `value_range`, `bands`, `picture_bands` and `no_data` that were given.
        custom_loader: whether the first step is one that we cannot stand in for.
        fixes_size: whether it brings every image to one size.
        only_loads: whether it only loads and packs, so that it can run on a part of an image.
    """

    def __init__(self, cfg: Config, native_size: bool = False, **reading: Any) -> None:
        self._config = cfg.filename
        steps = [step for step in testing_steps(cfg) if not is_mask_step(step)]
        self.steps = [step for step in steps if not (native_size and _rescales(step))]
        check_geometry(self.steps, cfg.filename)
        self.loader, *self.transforms = Compose(with_our_loaders(self.steps)).transforms
        self.custom_loader = image_loader([self.loader]) is None
        self.reading = {name: value for name, value in reading.items() if value is not None}
        for name in self.reading:
            self._need_our_loader(f"--{name.replace('_', '-')}")
        self.image_format = ImageFormat() if self.custom_loader else self.loader.format.changed(**self.reading)
        self.pads = any(isinstance(step, Pad) for step in self.transforms)
        self.fixes_size = any(_rescales(step) and step.get("scale") for step in self.steps)
        # A scale goes on top of the config's resizing, and before the steps that make the size suit the backbone.
        names = [*map(type_name, self.steps[1:-1]), "Pad"]
        self.scaled_before = next(i for i, name in enumerate(names) if name in ("Pad", "ResizeToMultiple"))
        self.only_loads = not self.custom_loader and [*map(type_name, self.steps[1:])] == ["PackSegInputs"]

    def pack(self, raster: Raster) -> torch.Tensor:
        """The C×H×W `inputs` of a part of an image, if it `only_loads`."""
        return self.transforms[0](as_loaded(raster, self.loader.to_float32))["inputs"]

    def _need_our_loader(self, what: str) -> None:
        if self.custom_loader:
            raise ConfigError(
                f"{self._config} has a custom image loader, so {what} cannot be used. "
                "Start its test pipeline with a plain LoadImageFromFile."
            )

    def _loaded(self, image: InputImage) -> dict[str, Any]:
        if image.path is None and image.file and type(self.loader) is LoadImageFromFile:
            return _load_array(self.loader, image.file.values)
        if image.path is None:
            self._need_our_loader("an array")
        source = {} if image.path is None else dict(img_path=str(image.path))
        if self.custom_loader or image.raster is None:
            return self.loader(source)
        return source | as_loaded(image.raster, self.loader.to_float32)

    def __call__(self, image: InputImage, scale: Scale = UNSCALED) -> dict[str, Any]:
        """The `inputs` and `data_samples` of one image. After `Pad`, the sample has its `unpadded_shape`."""
        source = image.path or "The array"
        meta: dict[str, Any] = {}
        try:
            results = self._loaded(image)
            for index, transform in enumerate(self.transforms):
                # Taken here, since PackSegInputs' `meta_keys` may leave them out.
                meta |= {key: results[key] for key in ("ori_shape", "flip", "flip_direction") if key in results}
                if index == self.scaled_before and scale != UNSCALED:
                    results["img"] = resized(results["img"], scale)
                    results["img_shape"] = results["img"].shape[:2]
                if isinstance(transform, Pad):
                    meta["unpadded_shape"] = results["img"].shape[:2]
                results = transform(results)
        except AssertionError as error:  # how mmcv reports a format that OpenCV lacks, or a size that Pad exceeds
            raise DataError(f"{source} fails in the config's pipeline. Check its format and size.") from error
        except cv2.error as error:
            if "in function 'resize'" not in str(error):
                raise
            raise DataError(f"{source} fails in the config's pipeline ({error.err}). Check its size.") from error
        if scale != UNSCALED:
            meta.setdefault("unpadded_shape", tuple(results["inputs"].shape[1:]))
        results["data_samples"].set_metainfo(meta)
        if image.mask is not None:
            results["mask"] = PixelData(data=torch.from_numpy(image.mask.astype(np.int32))[None])
        return results
