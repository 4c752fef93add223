"""A weighted sample of labelled pixels and their features, of a size that does not depend on the dataset's."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from mmseg.structures import SegDataSample
from torch import Tensor
from torch.nn.functional import grid_sample

from mmseg_vbll.errors import DataError
from mmseg_vbll.models import UncertaintyEncoderDecoder
from mmseg_vbll.models.feature_sampling import nearest_rows
from mmseg_vbll.models.tiling.windows import WindowGrid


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


def _checked_labels(sample: SegDataSample, classes: int, ignore_index: int) -> Tensor:
    labels: Tensor = sample.gt_sem_seg.data[0].cpu()
    mask = sample.get("seg_map_path", "A mask")
    if labels.shape != sample.ori_shape[:2]:
        raise DataError(
            f"{mask} is {tuple(labels.shape)}, but its image is {tuple(sample.ori_shape)}. "
            "Give them one size, and load the masks after any resizing in the test pipeline."
        )
    stray = labels[(labels != ignore_index) & ((labels < 0) | (labels >= classes))]
    if len(stray):
        raise DataError(
            f"{mask} holds label {int(stray[0])}, but the model has {classes} classes (0–{classes - 1}, "
            f"{ignore_index} ignored). Use the dataset settings that the model was trained with."
        )
    return labels


def _draw(labels: Tensor, labelled: Tensor, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Flat positions, and how many pixels each stands for. A class's share goes with the root of its area."""
    positions = labelled.flatten().nonzero()[:, 0]
    own = labels.flatten()[positions]
    chance = torch.bincount(own).double().rsqrt()[own]
    edges = chance.cumsum(0)
    evenly = (torch.arange(count) + torch.rand(count, generator=generator, dtype=torch.float64)) / count
    chosen = torch.searchsorted(edges, evenly * edges[-1]).clamp(max=len(edges) - 1)
    # Shuffled, so that the first few are a fair sample too.
    chosen = chosen[torch.randperm(count, generator=generator)]
    return positions[chosen], (edges[-1] / count / chance[chosen]).float()


def _read_points(
    model: UncertaintyEncoderDecoder, grid: WindowGrid, points: Tensor, probes: int
) -> tuple[Tensor, Tensor]:
    """φ at P×2 points (x, y) that run from 0 to 1 across the image; and novelty's rows at the first `probes`.

    φ is interpolated, and averaged over windows, as prediction does with the logits.
    """
    head = model.decode_head
    points = torch.stack([grid.columns.to_input(points[:, 0]), grid.rows.to_input(points[:, 1])], dim=1)
    extent = points.new_tensor([grid.columns.extent, grid.rows.extent])
    total, count = points.new_zeros(len(points), head.channels), points.new_zeros(len(points), 1)
    rows = points.new_zeros(min(probes, len(points)), sum(head.novelty.widths))
    for top, left in itertools.product(grid.rows.starts, grid.columns.starts):
        local = points - points.new_tensor([left, top])
        inside = ((local >= 0) & (local <= extent)).all(1)
        if not inside.any():
            continue
        place = (local - 0.5) / (extent - 1).clamp(min=1) if model.align_corners else local / extent
        where = 2 * place[None, None, inside] - 1
        levels = model.extract_feat(grid.window(top, left))
        features = head.features(levels)
        total[inside] += grid_sample(features, where, "bilinear", "border", model.align_corners)[0, :, 0].T
        count[inside] += 1
        if probed := int(inside[:probes].sum()):
            maps = [features, *head.levels(levels)]
            rows[inside[:probes]] = nearest_rows(maps, where[:, :, :probed], model.align_corners)
    return total / count, rows


class _Filling:
    """A sample that is written in place, since joining pieces would need its memory twice."""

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

    `images` are as a test pipeline packs them with their masks.
    """
    head, like = model.decode_head, model.decode_head.conv_seg.weight
    each, probes = max(1, size // len(images)), -(-novelty_size // len(images))
    sample = _Filling(each * len(images), head.channels, like)
    novelty = _Filling(probes * len(images), sum(head.novelty.widths), like)
    generator = torch.Generator().manual_seed(0)

    for packed in images:
        mask = _checked_labels(packed["data_samples"], head.num_classes, head.ignore_index)
        labelled = mask != head.ignore_index
        count = min(each, int(labelled.sum()))
        if count == 0:
            continue
        positions, areas = _draw(mask, labelled, count, generator)
        height, width = mask.shape
        points = torch.stack([(positions % width + 0.5) / width, (positions // width + 0.5) / height], dim=1)
        batch = model.data_preprocessor({key: [value] for key, value in packed.items()})
        grid = WindowGrid(batch["inputs"], batch["data_samples"][0], model.test_cfg)
        features, rows = _read_points(model, grid, points.to(like), probes)
        if not features.isfinite().all():
            raise DataError(
                f"The features of {packed['data_samples'].get('img_path')} are not finite. "
                "Check the checkpoint's training log for a NaN loss."
            )
        labels = mask.flatten()[positions]
        sample.add(features, labels, areas)
        novelty.add(rows, labels[: len(rows)], areas[: len(rows)] * count / max(len(rows), 1))
    if sample.count == 0:
        raise DataError(f"No mask has a pixel other than ignore_index={head.ignore_index}. Check the masks.")
    return sample.result(), novelty.result()
