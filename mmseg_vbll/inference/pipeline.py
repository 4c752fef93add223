"""Make a network's input from an image, with the config's test pipeline and the model's preprocessor."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import cv2
import mmcv
import numpy as np
import torch
from mmcv.transforms import LoadImageFromFile, Pad
from mmengine import Config
from mmengine.dataset import Compose
from mmseg.models import SegDataPreProcessor
from torch import Tensor

from mmseg_vbll.compat.configs import type_name
from mmseg_vbll.datasets.settings import is_mask_step, testing_steps
from mmseg_vbll.datasets.transforms import as_loaded, image_loader, with_our_loaders
from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.inference.options import PredictOptions
from mmseg_vbll.inference.resizing import resized, resized_part, scaled_size
from mmseg_vbll.inference.scaling import UNSCALED, Scale
from mmseg_vbll.inference.sources import ImageSource
from mmseg_vbll.io.image_format import ImageFormat
from mmseg_vbll.models.geometry import check_geometry
from mmseg_vbll.models.windows import NetworkInput, WindowPlan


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


def is_stock_preprocessor(preprocessor: Any) -> bool:
    """mmseg's treats each pixel alone, so it can run on one window at a time."""
    return type(preprocessor).forward is SegDataPreProcessor.forward


def _preprocessed_by_window(
    read: Callable[[slice, slice], Tensor], size: Sequence[int], preprocessor: Any
) -> tuple[NetworkInput, Sequence[int]]:
    """Normalise each window of C×H×W values when it is read. Also returns the preprocessor's padded size."""
    padding, unpadded = preprocessor.test_cfg or {}, copy.copy(preprocessor)
    unpadded.test_cfg = None
    image = NetworkInput(
        read=lambda rows, columns: unpadded(dict(inputs=[read(rows, columns)]))["inputs"],
        size=size,
        device=torch.device(preprocessor.device),
        fill=preprocessor.pad_val if padding else 0,
    )
    unit, least = padding.get("size_divisor") or 1, padding.get("size") or size
    return image, [max(unit * math.ceil(side / unit), wanted) for side, wanted in zip(size, least, strict=True)]


class ImagePipeline:
    """The test pipeline without its mask steps.

    Attributes:
        steps: the settings of the steps.
        loader: the first step, and `transforms` the others.
        scaled_before: which of `transforms` follows the resizing to an image's scale.
        image_format: the config's, changed by the options.
        custom_loader: whether the first step is one that we cannot stand in for.
        fixes_size: whether it brings every image to one size.
        only_loads: whether it only loads and packs, so that it can run on a part of an image.
    """

    def __init__(self, cfg: Config, options: PredictOptions | None = None) -> None:
        options, self._config = options or PredictOptions(), cfg.filename
        steps = [step for step in testing_steps(cfg) if not is_mask_step(step)]
        self.steps = [step for step in steps if not (options.native_size and _rescales(step))]
        check_geometry(self.steps, cfg.filename)
        self.loader, *self.transforms = Compose(with_our_loaders(self.steps)).transforms
        self.custom_loader = image_loader([self.loader]) is None
        for name in options.reading():
            self._need_our_loader(f"--{name.replace('_', '-')}")
        self.image_format = (
            ImageFormat() if self.custom_loader else self.loader.format.changed(**options.reading())
        )
        self.pads = any(isinstance(step, Pad) for step in self.transforms)
        self.fixes_size = any(_rescales(step) and step.get("scale") for step in self.steps)
        # A scale goes on top of the config's resizing, and before the steps that make the size suit the backbone.
        names = [*map(type_name, self.steps[1:-1]), "Pad"]
        self.scaled_before = next(i for i, name in enumerate(names) if name in ("Pad", "ResizeToMultiple"))
        self.only_loads = not self.custom_loader and [*map(type_name, self.steps[1:])] == ["PackSegInputs"]

    def _need_our_loader(self, what: str) -> None:
        if self.custom_loader:
            raise ConfigError(
                f"{self._config} has a custom image loader, so {what} cannot be used. "
                "Start its test pipeline with a plain LoadImageFromFile."
            )

    def _loaded(self, source: ImageSource) -> dict[str, Any]:
        if source.path is None and source.file and type(self.loader) is LoadImageFromFile:
            return _load_array(self.loader, source.file.values)
        if source.path is None:
            self._need_our_loader("an array")
        named = {} if source.path is None else dict(img_path=str(source.path))
        if self.custom_loader or source.raster is None:
            return self.loader(named)
        return named | as_loaded(source.raster, self.loader.to_float32)

    def _packed(self, source: ImageSource, scale: Scale) -> tuple[dict[str, Any], Sequence[int] | None]:
        """The image's `inputs` and `data_samples` and, if a step padded it, its size before that."""
        meta: dict[str, Any] = {}
        unpadded_size = None
        try:
            results = self._loaded(source)
            for index, transform in enumerate(self.transforms):
                # Taken here, since PackSegInputs' `meta_keys` may leave them out.
                meta |= {key: results[key] for key in ("ori_shape", "flip", "flip_direction") if key in results}
                if index == self.scaled_before and scale != UNSCALED:
                    results["img"] = resized(results["img"], scale)
                    results["img_shape"] = results["img"].shape[:2]
                if isinstance(transform, Pad):
                    unpadded_size = results["img"].shape[:2]
                results = transform(results)
        except AssertionError as error:  # how mmcv reports a format that OpenCV lacks, or a size that Pad exceeds
            raise DataError(f"{source.name} fails in the config's pipeline. Check its format and size.") from error
        except cv2.error as error:
            if "in function 'resize'" not in str(error):
                raise
            raise DataError(
                f"{source.name} fails in the config's pipeline ({error.err}). Check its size."
            ) from error
        results["data_samples"].set_metainfo(meta)
        return results, unpadded_size

    def run_whole(self, source: ImageSource, scale: Scale, preprocessor: Any) -> tuple[NetworkInput, WindowPlan]:
        """Run the steps now, on the whole image."""
        packed, unpadded_size = self._packed(source, scale)
        values, sample = packed["inputs"], packed["data_samples"]
        if not is_stock_preprocessor(preprocessor):
            batch = preprocessor(dict(inputs=[values], data_samples=[sample]))
            plan = WindowPlan.of_sample(batch["inputs"], batch["data_samples"][0], unpadded_size)
            return NetworkInput.of_tensor(batch["inputs"]), plan
        image, padded_size = _preprocessed_by_window(
            lambda rows, columns: values[:, rows, columns], values.shape[1:], preprocessor
        )
        plan = WindowPlan.of_sample(values[None], sample, unpadded_size or values.shape[1:])
        return image, replace(plan, padded_size=padded_size)

    def run_by_window(
        self, source: ImageSource, scale: Scale, preprocessor: Any
    ) -> tuple[NetworkInput, WindowPlan]:
        """Run them on each window when it is read. This needs `only_loads`, and a stock preprocessor."""
        size = scaled_size(source.size, scale)

        def packed(rows: slice, columns: slice) -> Tensor:
            return self.transforms[0](as_loaded(source.read(rows, columns), self.loader.to_float32))["inputs"]

        def channels_last(rows: slice, columns: slice) -> np.ndarray:
            return packed(rows, columns).permute(1, 2, 0).numpy()

        def scaled(rows: slice, columns: slice) -> Tensor:
            return torch.from_numpy(resized_part(channels_last, source.size, size, rows, columns)).permute(2, 0, 1)

        image, padded_size = _preprocessed_by_window(packed if size == source.size else scaled, size, preprocessor)
        return image, WindowPlan(source.size, size, padded_size, metainfo=dict(img_path=source.name))
