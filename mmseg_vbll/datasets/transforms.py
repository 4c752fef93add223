"""Pipeline steps that load files through our readers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform
from mmseg.registry import TRANSFORMS

from mmseg_vbll.compat.configs import type_name
from mmseg_vbll.errors import DataError
from mmseg_vbll.files.decoding import decode
from mmseg_vbll.files.images import ValueRange, check_value_range, picture_of
from mmseg_vbll.files.masks import MaskEncoding, check_same_size, read_mask


def as_loaded(picture: np.ndarray, to_float32: bool = False) -> dict[str, Any]:
    """Turn H×W×3 RGB bytes into the BGR `img` and the shapes that LoadImageFromFile would give."""
    image = np.ascontiguousarray(picture[..., ::-1], np.float32 if to_float32 else np.uint8)
    return dict(img=image, img_shape=image.shape[:2], ori_shape=image.shape[:2])


@TRANSFORMS.register_module()
class LoadScaledImage(BaseTransform):
    """LoadImageFromFile for any bit depth. It refuses truncated files, and those with extra pages or bands.

    Args:
        value_range: the values that become 0 and 255, in files of more than 8 bits.
        to_float32: as in LoadImageFromFile.
    """

    def __init__(self, value_range: ValueRange = None, to_float32: bool = False) -> None:
        check_value_range(value_range)
        self.value_range, self.to_float32 = value_range, to_float32

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        file = decode(results["img_path"])
        picture = picture_of(file, self.value_range, results["img_path"])
        return results | as_loaded(picture, self.to_float32) | dict(exif_orientation=file.orientation)


@dataclass(frozen=True)
class LoadMask:
    """The pipeline step that FolderSegDataset runs in place of LoadAnnotations."""

    encoding: MaskEncoding
    orientation: str | None

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        if "seg_map_path" not in results:
            raise DataError(f"{results['img_path']} has no mask, or several. Give it one, or remove it.")
        turn = results.get("exif_orientation", 1)
        mask = read_mask(results["seg_map_path"], turn if self.orientation == "stored" else 1)
        check_same_size(mask.content, results["img_path"], results["ori_shape"], turn != 1)
        return results | dict(gt_seg_map=self.encoding.apply(mask), seg_fields=["gt_seg_map"])


def with_our_loaders(steps: Any, load_mask: Callable[[dict], dict] | None = None) -> Any:
    """Replace the stock loaders, nested ones too. An image loader with options, such as a backend, stays."""
    if isinstance(steps, list | tuple):
        return [with_our_loaders(step, load_mask) for step in steps]
    if not isinstance(steps, Mapping):
        return steps
    options = {key: value for key, value in steps.items() if key != "type" and value is not None}
    if type_name(steps) == "LoadImageFromFile" and options.keys() <= {"to_float32"}:
        return dict(type="LoadScaledImage", **options)
    if type_name(steps) == "LoadAnnotations" and load_mask is not None:
        return load_mask
    nested = {"transforms": with_our_loaders(steps["transforms"], load_mask)} if "transforms" in steps else {}
    return {**steps, **nested}


def image_loader(steps: Any) -> LoadScaledImage | None:
    """Return the LoadScaledImage among built pipeline steps, if there is one."""
    return next((step for step in steps if isinstance(step, LoadScaledImage)), None)
