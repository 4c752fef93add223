"""The stages of prediction that follow InputStage: a network on one window, and then one band of rows.

A graph runs each in a loop, so that it holds no more than prediction does.
"""

import dataclasses
import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mmseg_vbll.apis.exporting.graph_resizing import (
    BicubicByMatrices,
    Taps,
    as_length,
    bilinear_taps,
    count_to,
    gathered,
    weighted,
)
from mmseg_vbll.functional import InverseGammaNoise, LogitDistribution
from mmseg_vbll.functional.analytic import estimate_without_branches
from mmseg_vbll.functional.portable import PortableFunctions, TabulatedNoise
from mmseg_vbll.inference.model import LoadedModel
from mmseg_vbll.models.segmentors.coarse_outputs import Channels, coarse_outputs
from mmseg_vbll.models.segmentors.encoder_decoder import UncertaintyEncoderDecoder


class NetworkStage(nn.Module):
    """From one N×C×H×W window of each image to its N×h×w×C coarse outputs. With `labels_only`, no scorer runs."""

    #: What those channels mean. Running the stage sets it.
    channels: Channels

    def __init__(self, network: UncertaintyEncoderDecoder, labels_only: bool = False) -> None:
        super().__init__()
        self.network, self._scorers = network, [] if labels_only else network.ready_scorers()

    def forward(self, window: Tensor) -> Tensor:
        with PortableFunctions(), BicubicByMatrices():
            maps, channels = coarse_outputs(
                self.network.decode_head, self._scorers, self.network.extract_feat(window)
            )
        if not torch.compiler.is_compiling():
            self.channels = channels
        return maps.movedim(1, -1)


class MeanStage(nn.Module):
    """The same for the mean logits alone, which are all that the labels need under `keep_labels`."""

    def __init__(self, network: UncertaintyEncoderDecoder) -> None:
        super().__init__()
        self.network = network

    def forward(self, window: Tensor) -> Tensor:
        head = self.network.decode_head
        with PortableFunctions(), BicubicByMatrices():
            return head.cls_seg(head.features(self.network.extract_feat(window))).movedim(1, -1)


def network_stages(model: UncertaintyEncoderDecoder, labels_only: bool) -> Sequence[NetworkStage | MeanStage]:
    if labels_only and model.keep_labels and len(model.networks()) == 1:
        return [MeanStage(model)]
    return [NetworkStage(network, labels_only) for network in model.networks()]


def _tabulated(channels: Channels) -> Channels:
    logits = channels.logits
    if not (isinstance(logits, LogitDistribution) and isinstance(logits.noise, InverseGammaNoise)):
        return channels
    return Channels(dataclasses.replace(logits, noise=TabulatedNoise.of(logits.noise)), channels.names)


class BandStage(nn.Module):
    """From the networks' coarse outputs to one band's R×W labels and maps, in the order of `names`."""

    def __init__(
        self,
        loaded: LoadedModel,
        stages: Sequence[NetworkStage | MeanStage],
        resizes: bool,
        labels_only: bool = False,
    ) -> None:
        super().__init__()
        model = loaded.model
        self.names, self._resizes = ["labels", *([] if labels_only else model.map_names())], resizes
        self._channels = [_tabulated(stage.channels) for stage in stages if isinstance(stage, NetworkStage)]
        self._settings = [(stage.network.align_corners, stage.network.test_cfg.get("blend")) for stage in stages]
        self._pool = functools.partial(model.pool, estimator=estimate_without_branches)
        self._score = None if labels_only else functools.partial(model.score, scorers=model.ready_scorers())

    def _taps(self, network: int, index: Tensor, original: int, cells: int, layout: Tensor) -> tuple[Tensor, Taps]:
        """What `resampled_tiles` does along one axis. Returns each tap's window, and its cell in that window."""
        (align_corners, blend), (unpadded, length, extent, stride, count) = (
            self._settings[network],
            layout.unbind(),
        )
        pixels, shares = index[None], torch.ones(1, 1)
        if self._resizes:
            pixels, shares = bilinear_taps(index, unpadded, as_length(original), align_corners)
        first = (pixels - extent + stride).clamp(min=0) // stride
        windows = first + count_to(count.minimum((extent - 1) // stride + 2))[:, None, None]
        within = pixels - (windows * stride).minimum(length - extent)
        weights = ((windows < count) & (within >= 0)).float()
        weights = weights * (within.minimum(extent - 1 - within).float() + 0.5) if blend else weights
        lines, parts = bilinear_taps(within.clamp(min=0), as_length(cells), extent, align_corners)
        windows, parts = windows.minimum(count - 1), parts * (shares * weights / weights.sum(0))
        return torch.stack([windows, windows]).flatten(0, 2), (lines.flatten(0, 2), parts.flatten(0, 2))

    def forward(self, image: Tensor, rows: Tensor, coarse: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """`rows` count on through the images. `coarse` has each network's V×N×h×w×C outputs and its layout."""
        bands, (count, height, width, _) = [], image.shape
        owners = rows // as_length(height)
        for network in range(len(self._settings)):
            maps, (down, across) = coarse[2 * network], coarse[2 * network + 1].unbind()
            windows, (lines, weights) = self._taps(network, rows - owners * height, height, maps.shape[2], down)
            side_by_side = windows[..., None] * across[-1] + count_to(across[-1])
            lines = (side_by_side * count + owners[:, None]) * maps.shape[2] + lines[..., None]
            band = (gathered(maps.flatten(0, 2), 0, lines) * weights[..., None, None, None]).sum(0).flatten(1, 2)
            windows, (cells, weights) = self._taps(network, torch.arange(width), width, maps.shape[3], across)
            band = weighted(band, 1, (windows * maps.shape[3] + cells, weights)).sum(1)
            bands.append(band)
        if not self._channels:
            return (bands[0].argmax(2),)
        outputs = [each.split(band.movedim(-1, 0)[None]) for each, band in zip(self._channels, bands, strict=True)]
        with PortableFunctions():
            prediction = self._pool(outputs)
            scored: dict[str, Tensor] = {}
            if self._score:
                prediction, scored = self._score(prediction, outputs)
            return prediction.labels[0], *(scored[name][0] for name in self.names[1:])
