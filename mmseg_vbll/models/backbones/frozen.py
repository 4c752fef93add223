"""A frozen general-purpose network, with image filters beside it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmseg.registry import MODELS
from torch import Tensor, nn
from torch.nn.functional import interpolate

from mmseg_vbll.errors import CheckpointError
from mmseg_vbll.models.backbones.dinov2 import Dinov2
from mmseg_vbll.models.backbones.filter_bank import filter_bank
from mmseg_vbll.models.backbones.published import read_weights

#: ImageNet's, for RGB values from 0 to 255. DINOv2 was trained with them.
MEAN, STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
# From this many pixels a patch, the filters run at half resolution.
_COARSE_PATCH = 20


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
    ) -> None:
        super().__init__()
        self.network = Dinov2(**architecture).requires_grad_(False)
        self.pixels_per_patch, self.input_is_rgb = pixels_per_patch, input_is_rgb
        self.source, self.picture_channels = source, picture_channels and list(picture_channels)
        order = slice(None, None, 1 if input_is_rgb else -1)
        mean, std, own_mean, own_std = torch.tensor([input_mean[order], input_std[order], MEAN, STD])[
            ..., None, None
        ]
        self.register_buffer("gain", std / own_std, persistent=False)
        self.register_buffer("offset", (mean - own_mean) / own_std, persistent=False)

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
        tokens = self.network(interpolate(colours, size, mode="bicubic" if span <= patch else "bilinear"))
        if span >= _COARSE_PATCH:
            images = interpolate(images, [(side + 1) // 2 for side in sides], mode="bilinear")
        # Differences of neighbouring pixels are lost in half precision.
        with torch.autocast(images.device.type, enabled=False):
            return [filter_bank(images), tokens]
