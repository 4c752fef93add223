"""Prediction as two stages that can be traced for any size: the network, and then one band of rows.

A graph runs the second in a loop, so that it holds no more of the moments at full size than prediction does.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad

from mmseg_vbll.files.image_format import MAX_DEVIATIONS, ImageFormat
from mmseg_vbll.functional import InverseGammaNoise, LogitDistribution
from mmseg_vbll.functional.analytic import estimate_without_branches
from mmseg_vbll.functional.portable import PortableFunctions, TabulatedNoise
from mmseg_vbll.models.segmentors.coarse_outputs import Channels, coarse_outputs
from mmseg_vbll.models.segmentors.encoder_decoder import UncertaintyEncoderDecoder, select_maps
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
    """From images to each network's coarse outputs, and where B bands of R rows lie in them.

    The images are N×H×W×3 RGB bytes or, if `image_format` standardises bands, N×H×W×C floats in their own units.
    """

    def __init__(self, model: UncertaintyEncoderDecoder, image_format: ImageFormat | None = None) -> None:
        super().__init__()
        self._moments = (image_format.mean, image_format.std) if image_format and image_format.mean else None
        self.model, self._padding = model, _Padding(model.data_preprocessor)
        self._scorers = [network.ready_scorers() for network in model.networks()]
        #: What the channels of each network's outputs mean. Running the stage fills it.
        self.channels: list[Channels] = []

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        """Three tensors for each network.

        They are all images' coarse rows (C×Nh×w), the two coarse rows around each image row (B×2×R), and the
        lower one's weight (B×R).
        """
        model, preprocessor = self.model, self.model.data_preprocessor
        count, height, width, _ = image.shape
        inputs = image.permute(0, 3, 1, 2).float()
        if self._moments:
            mean, std = (torch.tensor(list(values)).float().view(-1, 1, 1) for values in self._moments)
            scaled = ((inputs - mean) / std).clamp(-MAX_DEVIATIONS, MAX_DEVIATIONS)
            valid = inputs.sum(1, keepdim=True).isfinite()
            sums, counts = (part.sum((2, 3), keepdim=True) for part in (scaled.where(valid, 0.0), valid.float()))
            inputs = scaled.where(valid, sums / counts.clamp(min=1))
        # mmseg loads colours as BGR and bands in order. Its preprocessor may reverse any three channels.
        if inputs.shape[1] == 3 and preprocessor.channel_conversion == bool(self._moments):
            inputs = inputs.flip(1)
        if hasattr(preprocessor, "mean"):
            inputs = (inputs - preprocessor.mean) / preprocessor.std
        inputs = self._padding(inputs)
        band_rows = _BAND_LOGITS // (model.num_classes * width) + 2
        bands = (count * height + band_rows - 1) // band_rows
        # The last band is filled up with copies of the last row.
        rows = (torch.arange(bands)[:, None] * band_rows + torch.arange(band_rows)).clamp(max=count * height - 1)
        owners = rows // height
        results = []
        for network, scorers in zip(model.networks(), self._scorers, strict=True):
            with PortableFunctions():
                maps, channels = coarse_outputs(network.decode_head, scorers, network.extract_feat(inputs))
            if len(self.channels) < len(self._scorers):
                self.channels.append(channels)
            coarse = maps.shape[2]
            ramp = torch.arange(coarse).float().view(1, 1, -1, 1)
            places = interpolate(ramp, (inputs.shape[2], 1), mode="bilinear", align_corners=network.align_corners)
            place = places.flatten()[rows - owners * height]
            lines = torch.stack([place.floor(), place.ceil()], dim=1).long().clamp(max=coarse - 1)
            results += [
                maps.transpose(0, 1).flatten(1, 2),
                lines + owners[:, None] * coarse,
                place - place.floor(),
            ]
        return tuple(results)


def _tabulated(channels: Channels) -> Channels:
    logits = channels.logits
    if not (isinstance(logits, LogitDistribution) and isinstance(logits.noise, InverseGammaNoise)):
        return channels
    return Channels(dataclasses.replace(logits, noise=TabulatedNoise.of(logits.noise)), channels.names)


class BandStage(nn.Module):
    """From one band of what a NetworkStage has given to its R×W labels and maps, in the order of `names`."""

    def __init__(self, stage: NetworkStage) -> None:
        super().__init__()
        model = stage.model
        self.names, self._padding = ["labels", *model.map_names()], _Padding(model.data_preprocessor)
        self._channels = [_tabulated(channels) for channels in stage.channels]
        self._align_corners = [network.align_corners for network in model.networks()]
        self._predict = functools.partial(
            model.predict_pixels, scorers=model.ready_scorers(), estimator=estimate_without_branches
        )

    def forward(self, image: Tensor, coarse: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """`coarse` has the three tensors of each network, the last two for this band alone."""
        outputs, width = [], image.shape[2]
        for index, channels in enumerate(self._channels):
            maps, lines, shares = coarse[3 * index : 3 * index + 3]
            above, below = maps.index_select(1, lines[0]), maps.index_select(1, lines[1])
            band = (above + (below - above) * shares[:, None])[None]
            size = shares.shape[0], self._padding.length(width, 1)
            band = interpolate(band, size, mode="bilinear", align_corners=self._align_corners[index])
            outputs.append(channels.split(band.narrow(3, 0, width)))
        with PortableFunctions():
            prediction, scored = self._predict(outputs)
            found = select_maps(self.names[1:], prediction, scored)
            return prediction.labels[0], *(values[0] for values in found.values())
