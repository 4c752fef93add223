"""Find the padding that a test pipeline added, and refuse geometric steps that cannot be undone."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from mmseg_vbll.errors import ConfigError

# With the names of Albumentations' steps, which mmseg's `Albu` runs.
_GEOMETRIC = re.compile("Resize|Pad|Flip|Crop|Rot|Mosaic|Affine|Perspective|Shear|Translate|Transpose|Elastic")
_FIX = "Only resizing, one RandomFlip, and then one Pad can be undone. Remove the other steps, or reorder them."


def _step_names(steps: Any) -> Iterator[str]:
    if isinstance(steps, Mapping):
        if "transforms" not in steps:
            yield str(getattr(steps["type"], "__name__", steps["type"])).rpartition(".")[2]
        yield from _step_names(steps.get("transforms", ()))
    elif isinstance(steps, list | tuple):
        for step in steps:
            yield from _step_names(step)


def check_geometry(steps: Any, config: object) -> None:
    """Raise ConfigError unless the maps of these pipeline steps can be aligned with the original image."""
    padded = False
    for name in filter(_GEOMETRIC.search, _step_names(steps)):
        if padded or not (name in ("Pad", "RandomFlip") or ("Resize" in name and "Crop" not in name)):
            place = f"{name} after Pad" if padded else name
            raise ConfigError(f"The test pipeline of {config} has {place}, which would misalign the maps. {_FIX}")
        padded = name == "Pad"


def _resized_shape(meta: Mapping[str, Any]) -> tuple[int, int]:
    across, down = meta.get("scale_factor", (1, 1))
    return round(meta["ori_shape"][0] * down), round(meta["ori_shape"][1] * across)


def size_before_pad(image: Tensor, meta: Mapping[str, Any]) -> tuple[int, int]:
    """The height and width of a C×H×W image before any `Pad`. It is given without the preprocessor's padding.

    mmcv records no amount, so it is inferred from the size, and confirmed by the border being constant.
    """
    size = image.shape[1], image.shape[2]
    if meta.get("pad_shape") is None or "ori_shape" not in meta:
        return size
    height, width = _resized_shape(meta)
    added = image.shape[1] - height, image.shape[2] - width
    # Pad's `pad_shape` includes the channels, and ResizeToMultiple's does not. A preprocessor overwrites it.
    from_pipeline = "img_padding_size" not in meta and "padding_size" not in meta
    stretched = from_pipeline and len(meta["pad_shape"]) == 2 and len(image) > 1
    if added == (0, 0) or (stretched and min(added) >= 0):
        return size
    borders = image[:, height:], image[:, :, width:]
    if min(added) >= 0 and all((border == image[:, -1:, -1:]).all() for border in borders):
        return height, width
    if from_pipeline:
        raise ConfigError(
            f"The test pipeline crops {meta.get('img_path', 'the image')}, or pads it with other than a constant "
            f"at the right and bottom, which would misalign the maps. {_FIX}"
        )
    return size


def check_not_padded(meta: Mapping[str, Any]) -> None:
    """Refuse a stock segmentor's prediction after `Pad`, whose padding it resizes along with the image."""
    shape = meta.get("pad_shape") or ()
    if len(shape) == 3 and tuple(shape[:2]) != _resized_shape(meta):
        raise ConfigError(
            "A plain model does not undo the test pipeline's Pad, so its labels are misaligned. Remove Pad, and "
            "set model.data_preprocessor.test_cfg=dict(size_divisor=…) or dict(size=…)."
        )
