"""Prediction as two stages that can be traced for any size: the network, and then one band of rows.

A graph runs the second in a loop, so that it holds no more of the moments at full size than prediction does.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad

from mmseg_vbll.functional import InverseGammaNoise, LogitDistribution, predict
from mmseg_vbll.functional.analytic import estimate_without_branches
from mmseg_vbll.functional.portable import PortableFunctions, TabulatedNoise
from mmseg_vbll.models.samples import MAP_FIELDS
from mmseg_vbll.models.segmentors.encoder_decoder import UncertaintyEncoderDecoder
from mmseg_vbll.models.tiling.windows import LEAST_SIDE

# Logits in one band.
_BAND_LOGITS = 2**17


class _Padding:
    """What the preprocessor adds to an image, and then the segmentor to a small one. Lengths may be symbols."""

    def __init__(self, preprocessor: Any) -> None:
        settings = preprocessor.test_cfg or {}
        self._size, self._divisor = settings.get("size"), settings.get("size_divisor")
        self._value = preprocessor.pad_val

    def _first(self, length: Any, axis: int) -> Any:
        if self._divisor:
            return (length + self._divisor - 1) // self._divisor * self._divisor
        return torch.sym_max(length, self._size[axis]) if self._size else length

    def length(self, length: Any, axis: int) -> Any:
        return torch.sym_max(self._first(length, axis), LEAST_SIDE)

    def __call__(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        rows, columns = self._first(height, 0), self._first(width, 1)
        if self._size or self._divisor:
            images = pad(images, (0, columns - width, 0, rows - height), value=self._value)
        return pad(images, (0, self.length(width, 1) - columns, 0, self.length(height, 0) - rows))


class NetworkStage(nn.Module):
    """From N×H×W×3 RGB bytes to the coarse maps, and to where each of B bands of R rows lies in them."""

    def __init__(self, model: UncertaintyEncoderDecoder) -> None:
        super().__init__()
        self.model, self._padding = model, _Padding(model.data_preprocessor)
        self._novelty = bool(model.decode_head.novelty.fitted)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """All images' coarse rows (C×Nh×w); the two around each row (B×2×R); and the lower one's share (B×R)."""
        model, preprocessor = self.model, self.model.data_preprocessor
        count, height, width, _ = image.shape
        inputs = image.permute(0, 3, 1, 2).float()
        # mmseg loads BGR, and a model that does not convert it has learned on BGR.
        inputs = inputs if preprocessor.channel_conversion else inputs.flip(1)
        if hasattr(preprocessor, "mean"):
            inputs = (inputs - preprocessor.mean) / preprocessor.std
        inputs = self._padding(inputs)
        with PortableFunctions():
            maps, _ = model.decode_head.coarse_maps(model.extract_feat(inputs), self._novelty)

        coarse = maps.shape[2]
        ramp = torch.arange(coarse).float().view(1, 1, -1, 1)
        places = interpolate(ramp, (inputs.shape[2], 1), mode="bilinear", align_corners=model.align_corners)
        band_rows = _BAND_LOGITS // (model.num_classes * width) + 2
        bands = (count * height + band_rows - 1) // band_rows
        # The last band is filled up with copies of the last row.
        rows = (torch.arange(bands)[:, None] * band_rows + torch.arange(band_rows)).clamp(max=count * height - 1)
        owners = rows // height
        place = places.flatten()[rows - owners * height]
        lines = torch.stack([place.floor(), place.ceil()], dim=1).long().clamp(max=coarse - 1)
        return maps.transpose(0, 1).flatten(1, 2), lines + owners[:, None] * coarse, place - place.floor()


class BandStage(nn.Module):
    """From one band of what NetworkStage gives to its R×W labels and maps, in the order of `names`."""

    def __init__(self, model: UncertaintyEncoderDecoder) -> None:
        super().__init__()
        head = model.decode_head
        self._novelty = bool(head.novelty.fitted)
        self.names = ["labels", *(name for name in MAP_FIELDS if name != "novelty" or self._novelty)]
        self._padding, self._classes = _Padding(model.data_preprocessor), model.num_classes
        self._align_corners, self._keep_labels = model.align_corners, model.keep_labels
        with torch.no_grad():
            template: LogitDistribution = head.distribution(torch.zeros(1, head.channels, 1, 1))
        if isinstance(template.noise, InverseGammaNoise):
            template = dataclasses.replace(template, noise=TabulatedNoise.of(template.noise))
        self._with_moments = template.with_moments

    def forward(self, image: Tensor, maps: Tensor, lines: Tensor, shares: Tensor) -> tuple[Tensor, ...]:
        rows, width = shares.shape[0], image.shape[2]
        above, below = maps.index_select(1, lines[0]), maps.index_select(1, lines[1])
        band = (above + (below - above) * shares[:, None])[None]
        size = rows, self._padding.length(width, 1)
        band = interpolate(band, size, mode="bilinear", align_corners=self._align_corners).narrow(3, 0, width)
        moments = band[:, : band.shape[1] - self._novelty].split(self._classes, dim=1)
        with PortableFunctions():
            result = predict(self._with_moments(moments), estimate_without_branches, self._keep_labels)
            return tuple(band[0, -1] if name == "novelty" else getattr(result, name)[0] for name in self.names)
