"""What a frozen network gives on the training images: at sampled pixels, and at whole patches."""

import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mmseg_vbll.fitting.pixel_sample import PixelSample, SampleBuffer
from mmseg_vbll.fitting.pixel_sampling import ImagePoints, Window, draw_points
from mmseg_vbll.io.masks import is_sparse
from mmseg_vbll.models import UncertaintyEncoderDecoder
from mmseg_vbll.models.tiling.windows import WindowPlan

# The values kept for pixels (400 MiB) and for patches (100 MiB), and the most pixels from one image.
_PIXEL_VALUES, _PATCH_VALUES, _IMAGE_PIXELS = 100 * 2**20, 25 * 2**20, 4096


@dataclass(frozen=True)
class FrozenSample:
    """The pixels train the head, and the patches fit PatchDistanceScorer.

    Attributes:
        pixels: the filter responses and then the token of each pixel, image after image.
        ends: where each image's pixels end.
        tokens: Q×C, of labelled patches.
        shares: Q×K, the share of each class in those patches.
    """

    pixels: PixelSample
    ends: list[int]
    tokens: Tensor
    shares: Tensor


def patch_shares(
    mask: Tensor, grid: WindowPlan, corner: tuple[int, int], size: torch.Size, classes: int, sparse: bool = False
) -> Tensor:
    """The share of each class in the h·w patches of the window at `corner`; zeros where one has a void pixel.

    A `sparse` mask's strokes fill no patch, so there the shares are those of a patch's labelled pixels.
    """
    places = []
    for axis, start, count, length in zip((grid.rows, grid.columns), corner, size, mask.shape, strict=True):
        centres = axis.to_input((torch.arange(length) + 0.5) / length)
        places.append(((centres - start) * count / axis.extent).floor().long())
    rows, columns = ((own >= 0) & (own < count) for own, count in zip(places, size, strict=True))
    patch = places[0][rows, None] * size[1] + places[1][columns]
    labels = mask[rows][:, columns].long()
    cells = patch * (classes + 1) + labels.where((labels >= 0) & (labels < classes), classes)
    counts = torch.bincount(cells.flatten(), minlength=size.numel() * (classes + 1)).view(-1, classes + 1)
    known = counts[:, :-1] if sparse else counts[:, :-1] * (counts[:, -1:] == 0)
    return known / known.sum(1, keepdim=True).clamp(min=1)


def _choose_patches(shares: Tensor, count: int) -> Tensor:
    """At most `count` labelled patches, with the classes as even as their numbers allow."""
    labelled = shares.any(1).nonzero()[:, 0]
    if len(labelled) <= count:
        return labelled
    labels = shares[labelled].argmax(1)
    return labelled[torch.multinomial(1 / torch.bincount(labels)[labels], count)]


@torch.no_grad()
def sample_frozen(
    model: UncertaintyEncoderDecoder, network: UncertaintyEncoderDecoder, images: Collection[dict[str, Any]]
) -> FrozenSample:
    """`model` preprocesses the images for `network`, which is the frozen one. They may be one and the same."""
    head = network.decode_head
    width = sum(head.in_channels)
    each = min(_IMAGE_PIXELS, _PIXEL_VALUES // width // len(images))
    pixels, ends = SampleBuffer(each * len(images), width, head.conv_seg.weight), []
    patches: list[tuple[Tensor, Tensor]] = []

    def levels_at(image: ImagePoints, sparse: bool, window: Window) -> Tensor:
        grid, (filters, tokens) = window.grid, network.extract_feat(window.inputs)
        shares = patch_shares(image.mask, grid, window.corner, tokens.shape[2:], head.num_classes, sparse)
        windows = len(images) * len(grid.rows.starts) * len(grid.columns.starts)
        chosen = _choose_patches(shares, max(1, _PATCH_VALUES // tokens.shape[1] // windows))
        patches.append((tokens[0].flatten(1).T[chosen], shares[chosen].to(tokens)))
        return torch.cat([window.rows(filters), window.rows(tokens)], dim=1)

    for image in draw_points(model, images, each):
        sparse = is_sparse(image.mask.numpy(), model.decode_head.ignore_index)
        pixels.add(image.read(network, functools.partial(levels_at, image, sparse)), image.labels, image.areas)
        ends.append(pixels.count)
    return FrozenSample(pixels.result(), ends, *(torch.cat(parts) for parts in zip(*patches, strict=True)))
