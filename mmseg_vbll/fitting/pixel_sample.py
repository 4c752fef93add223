"""A weighted sample of labelled pixels and their features, of a size that does not depend on the dataset's."""

import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mmseg_vbll.fitting.feature_sampling import nearest_rows
from mmseg_vbll.fitting.pixel_sampling import Window, draw_points
from mmseg_vbll.models import UncertaintyEncoderDecoder


@dataclass(frozen=True)
class PixelSample:
    """P×C features, P labels, and how many of the dataset's pixels each stands for, scaled to a mean of 1."""

    features: Tensor
    labels: Tensor
    weights: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Tensor | slice) -> "PixelSample":
        # Several times faster than indexing, on a CPU.
        features = self.features[index] if isinstance(index, slice) else self.features.index_select(0, index)
        return PixelSample(features, self.labels[index], self.weights[index])


class SampleBuffer:
    """Collects a PixelSample in place, since joining pieces would need its memory twice."""

    def __init__(self, size: int, width: int, like: Tensor) -> None:
        self._room = PixelSample(like.new_empty(size, width), like.new_empty(size).long(), like.new_empty(size))
        self.count = 0

    def add(self, features: Tensor, labels: Tensor, weights: Tensor) -> None:
        room = self._room[self.count : self.count + len(features)]
        room.features[:], room.labels[:], room.weights[:] = features, labels, weights
        self.count += len(features)

    def result(self) -> PixelSample:
        sample = self._room[: self.count]
        return PixelSample(sample.features, sample.labels, sample.weights / sample.weights.mean())


@torch.no_grad()
def sample_pixels(
    model: UncertaintyEncoderDecoder, images: Collection[dict[str, Any]], size: int, novelty_size: int = 0
) -> tuple[PixelSample, PixelSample]:
    """About `size` pixels with their φ, and about `novelty_size` of them with all that novelty reads.

    `images` are packed by a test pipeline, with their masks.
    """
    head, like = model.decode_head, model.decode_head.conv_seg.weight
    each, probes = max(1, size // len(images)), -(-novelty_size // len(images))
    sample = SampleBuffer(each * len(images), head.channels, like)
    novelty = SampleBuffer(probes * len(images), sum(head.novelty.widths), like)

    def features_at(novelty_rows: Tensor, window: Window) -> Tensor:
        levels, inside = model.extract_feat(window.inputs), window.inside
        features = head.features(levels)
        if probed := int(inside[:probes].sum()):
            maps = [features, *head.levels(levels)]
            novelty_rows[inside[:probes]] = nearest_rows(maps, window.where[:, :, :probed], model.align_corners)
        return window.rows(features)

    for image in draw_points(model, images, each):
        count = len(image.labels)
        rows = like.new_zeros(min(probes, count), sum(head.novelty.widths))
        sample.add(image.read(model, functools.partial(features_at, rows)), image.labels, image.areas)
        novelty.add(rows, image.labels[: len(rows)], image.areas[: len(rows)] * count / max(len(rows), 1))
    return sample.result(), novelty.result()
