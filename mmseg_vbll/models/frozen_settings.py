"""The settings of a model that is a frozen DINOv2 under a Bayesian head. `init` and `fit` write them."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmseg_vbll.io.image_format import ImageFormat
from mmseg_vbll.models.backbones.filter_bank import filter_channels
from mmseg_vbll.models.backbones.published import read_architecture

# A typical image is resized to about this many patches, but by a factor of no more than 2 either way.
_PATCHES = 900
# The side of a window, in patches. Attention takes time quadratic in their number.
_WINDOW = 48
# The decoder gets 64 channels for every this many classes.
_CLASSES_PER_WIDTH = 24


def frozen_model_settings(
    source: str, sizes: Sequence[Sequence[float]], classes: int, image_format: ImageFormat | None = None
) -> dict[str, Any]:
    """The `backbone`, `decode_head`, `scorers` and `test_cfg`, for images of these heights and widths."""
    architecture = read_architecture(source)
    patch, side = architecture["patch"], math.sqrt(np.median(np.prod(sizes, axis=1)) / _PATCHES)
    span = int(np.clip(round(side), patch // 2, 2 * patch))
    source = str(Path(source).resolve()) if Path(source).exists() else source
    bands = len(image_format.mean) if image_format else 0
    picture = dict(picture_channels=image_format.picture_channels) if image_format and bands else {}
    return dict(
        backbone=dict(
            type="FrozenDinov2", source=source, pixels_per_patch=span, architecture=architecture, **picture
        ),
        decode_head=dict(
            type="VBLLDetailHead",
            num_classes=classes,
            in_channels=[filter_channels(bands or 3), architecture["width"]],
            channels=64 * math.ceil(classes / _CLASSES_PER_WIDTH),
        ),
        scorers=[dict(type="PatchDistanceScorer")],
        test_cfg=dict(
            mode="slide", crop_size=(_WINDOW * span,) * 2, stride=(_WINDOW * span * 3 // 4,) * 2, blend=True
        ),
    )
