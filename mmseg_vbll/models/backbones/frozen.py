"""FrozenDinov2, which is DINOv2 beside fixed image filters, and the settings of a model that is built on it."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmseg.registry import MODELS
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, conv2d, interpolate, pad

from mmseg_vbll.errors import CheckpointError
from mmseg_vbll.io.image_format import ImageFormat
from mmseg_vbll.models.backbones.dinov2 import DEFAULT_SOURCE, Dinov2, read_architecture, read_weights

#: ImageNet's, for RGB values from 0 to 255. DINOv2 was trained with them.
MEAN, STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
# From this many pixels a patch, the filters run at half resolution.
_COARSE_PATCH = 20
# Standard deviations of the filters' Gaussians, in pixels.
_SCALES = (1, 2, 4, 8)
# A typical image is resized to about this many patches, but by a factor of no more than 2 either way.
_PATCHES = 900
# The side of a window, in patches. Attention takes time quadratic in their number.
_WINDOW = 48
# The decoder gets 64 channels for every this many classes.
_CLASSES_PER_WIDTH = 24

#: Where set, it gives the tokens of a network and its input, in place of a call. `fit` sets its cache here.
token_source: ContextVar[Callable[[Dinov2, Tensor], Tensor] | None] = ContextVar("token_source", default=None)


def filter_channels(bands: int = 3) -> int:
    """Count the bands, each scale's differences of Gaussians and three shape filters, and the local contrast."""
    return bands + (bands + 3) * len(_SCALES) + 1


def decoder_width(classes: int) -> int:
    return 64 * math.ceil(classes / _CLASSES_PER_WIDTH)


def _blur(maps: Tensor, std: float) -> Tensor:
    radius, channels = math.ceil(2.5 * std), maps.shape[1]
    kernel = (-(torch.arange(-radius, radius + 1, device=maps.device) / std).square() / 2).softmax(0)
    kernel = kernel.expand(channels, 1, 1, -1)
    across = conv2d(pad(maps, (radius,) * 4, mode="replicate"), kernel, groups=channels)
    return conv2d(across, kernel.mT, groups=channels)


def _edges_and_ridges(grey: Tensor, scale: float) -> list[Tensor]:
    """Return the gradient's length and the Hessian's two eigenvalues. None of them depends on direction."""
    wide = pad(grey, (1, 1, 1, 1), mode="replicate")
    left, right, up, down = wide[..., 1:-1, :-2], wide[..., 1:-1, 2:], wide[..., :-2, 1:-1], wide[..., 2:, 1:-1]
    xx, yy = left + right - 2 * grey, up + down - 2 * grey
    xy = (wide[..., 2:, 2:] + wide[..., :-2, :-2] - wide[..., 2:, :-2] - wide[..., :-2, 2:]) / 4
    mean, spread = (xx + yy) / 2, (((xx - yy) / 2).square() + xy.square()).sqrt()
    gradient = ((right - left).square() + (down - up).square()).sqrt() / 2
    return [scale * gradient, scale**2 * (mean + spread), scale**2 * (mean - spread)]


def filter_bank(images: Tensor) -> Tensor:
    """Return N×filter_channels(C)×H×W responses to normalised N×C×H×W images: the detail that patches lose."""
    responses, blurred, last = [], images, 0
    for scale in _SCALES:
        sharper, blurred, last = blurred, _blur(blurred, math.sqrt(scale**2 - last**2)), scale
        responses += [sharper - blurred, *_edges_and_ridges(blurred.mean(1, keepdim=True), scale)]
    filters = torch.cat(responses, dim=1)
    # Dividing by the local contrast makes a faint vessel look like a clear one.
    energy = _blur(avg_pool2d(filters.square().mean(1, keepdim=True), 4), 3)
    contrast = interpolate(energy, images.shape[2:], mode="bilinear").sqrt() + 0.01
    return torch.cat([images, filters / contrast, contrast.log()], dim=1)


@MODELS.register_module()
class FrozenDinov2(nn.Module):
    """Gives two levels: the filter bank's responses, and DINOv2's last patch tokens. Nothing in it trains.

    Args:
        architecture: the arguments of Dinov2.
        pixels_per_patch: how many of the input's pixels one patch spans. The image is resized to make it so.
        source: the hub name or folder from which `init_weights` loads. `fit` removes it from the config.
        input_mean: what the preprocessor subtracted from each channel.
        input_std: what it divided each by.
        input_is_rgb: False if it left the channels in BGR order.
        picture_channels: for an input of standardised bands, the three that DINOv2 takes as red, green and blue.
            The filters take them all. The three settings above are then unused.
        int8: on an x86 CPU, run most of DINOv2 in 8-bit integers.
    """

    gain: Tensor
    offset: Tensor

    def __init__(
        self,
        architecture: Mapping[str, int],
        pixels_per_patch: int = 14,
        source: str | None = None,
        input_mean: Sequence[float] = MEAN,
        input_std: Sequence[float] = STD,
        input_is_rgb: bool = True,
        picture_channels: Sequence[int] | None = None,
        int8: bool = False,
    ) -> None:
        super().__init__()
        self.network = Dinov2(**architecture, int8=int8).requires_grad_(False)
        self.pixels_per_patch, self.input_is_rgb = pixels_per_patch, input_is_rgb
        self.source, self.picture_channels = source, picture_channels and list(picture_channels)
        order = slice(None, None, 1 if input_is_rgb else -1)
        mean, std = torch.tensor([input_mean[order], input_std[order]])[..., None, None]
        imagenet_mean, imagenet_std = torch.tensor([MEAN, STD])[..., None, None]
        self.register_buffer("gain", std / imagenet_std, persistent=False)
        self.register_buffer("offset", (mean - imagenet_mean) / imagenet_std, persistent=False)

    def init_weights(self) -> None:
        if self.source is None:
            return
        try:
            self.network.load_published_weights(read_weights(self.source))
        except (KeyError, RuntimeError) as error:
            raise CheckpointError(
                f"The weights of {self.source} do not fit its config.json ({str(error)[:200]}). "
                "Download them again."
            ) from error

    def forward(self, inputs: Tensor) -> list[Tensor]:
        if self.picture_channels:
            images, colours = inputs, inputs[:, self.picture_channels]
        else:
            images = colours = (inputs if self.input_is_rgb else inputs.flip(1)) * self.gain + self.offset
        span, patch, sides = self.pixels_per_patch, self.network.patch, images.shape[2:]
        size: list[Any] = [torch.sym_max((side + span // 2) // span, 2) * patch for side in sides]
        colours = interpolate(colours, size, mode="bicubic" if span <= patch else "bilinear")
        source = None if torch.compiler.is_compiling() else token_source.get()
        tokens = source(self.network, colours) if source else self.network(colours)
        if span >= _COARSE_PATCH:
            images = interpolate(images, [(side + 1) // 2 for side in sides], mode="bilinear")
        # Differences of neighbouring pixels are lost in half precision, and in the TF32 of cuDNN's convolutions.
        without_cudnn = torch.backends.cudnn.flags(enabled=False) if images.is_cuda else nullcontext()
        with torch.autocast(images.device.type, enabled=False), without_cudnn:
            return [filter_bank(images), tokens]


def frozen_model_settings(
    source: str, sizes: Sequence[Sequence[float]], classes: int, image_format: ImageFormat | None = None
) -> dict[str, Any]:
    """Return the `backbone`, `decode_head`, `scorers` and `test_cfg`, for images of these heights and widths."""
    architecture = read_architecture(source)
    patch, side = architecture["patch"], math.sqrt(np.median(np.prod(sizes, axis=1)) / _PATCHES)
    span = int(np.clip(round(side), patch // 2, 2 * patch))
    source = str(Path(source).resolve()) if Path(source).exists() else source
    bands = len(image_format.mean) if image_format else 0
    optional: dict[str, Any] = (
        dict(picture_channels=image_format.picture_channels) if image_format and bands else {}
    )
    # Only these weights are known to bear the rounding.
    if source == DEFAULT_SOURCE:
        optional.update(int8=True)
    return dict(
        backbone=dict(
            type="FrozenDinov2", source=source, pixels_per_patch=span, architecture=architecture, **optional
        ),
        decode_head=dict(
            type="VBLLDetailHead",
            num_classes=classes,
            in_channels=[filter_channels(bands or 3), architecture["width"]],
            channels=decoder_width(classes),
        ),
        scorers=[dict(type="PatchDistanceScorer")],
        test_cfg=dict(
            mode="slide", crop_size=(_WINDOW * span,) * 2, stride=(_WINDOW * span * 3 // 4,) * 2, blend=True
        ),
    )
