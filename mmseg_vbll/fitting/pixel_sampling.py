"""Draw labelled pixels from an image, and read what a network gives at them."""

import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from mmseg.structures import SegDataSample
from torch import Tensor
from torch.nn.functional import grid_sample

from mmseg_vbll.errors import DataError
from mmseg_vbll.models.tiling.windows import WindowPlan


def _checked_mask(sample: SegDataSample, classes: int, ignore_index: int) -> Tensor:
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


@dataclass(frozen=True)
class Window:
    """One window of `grid`, and the points that lie in it.

    Attributes:
        corner: its top and left.
        inside: which of the image's points it holds.
        where: those points, as a 1×1×P×2 `grid_sample` grid.
    """

    grid: WindowPlan
    corner: tuple[int, int]
    inside: Tensor
    where: Tensor
    align_corners: bool

    @property
    def inputs(self) -> Tensor:
        return self.grid.window(*self.corner)

    def rows(self, maps: Tensor) -> Tensor:
        """Interpolate the window's 1×C×h×w maps at its points. Returns P×C."""
        return grid_sample(maps, self.where, "bilinear", "border", self.align_corners)[0, :, 0].T


@dataclass(frozen=True)
class ImagePoints:
    """P labelled pixels of one image.

    Attributes:
        inputs: the preprocessed 1×C×H×W image.
        sample: its data sample.
        mask: all its labels, on the CPU.
        points: P×2, as (x, y) from 0 to 1 across the image.
        labels: the P labels.
        areas: how many of the image's pixels each stands for.
    """

    inputs: Tensor
    sample: SegDataSample
    mask: Tensor
    points: Tensor
    labels: Tensor
    areas: Tensor

    def read(self, network: Any, rows_of: Callable[[Window], Tensor]) -> Tensor:
        """The P×C values that `rows_of` gives, averaged over the network's windows as logits are."""
        grid = WindowPlan(self.inputs, self.sample, network.test_cfg)
        points = torch.stack([grid.columns.to_input(self.points[:, 0]), grid.rows.to_input(self.points[:, 1])], 1)
        extent = points.new_tensor([grid.columns.extent, grid.rows.extent])
        total, count = None, points.new_zeros(len(points), 1)
        for top, left in itertools.product(grid.rows.starts, grid.columns.starts):
            local = points - points.new_tensor([left, top])
            inside = ((local >= 0) & (local <= extent)).all(1)
            if not inside.any():
                continue
            place = (local - 0.5) / (extent - 1).clamp(min=1) if network.align_corners else local / extent
            rows = rows_of(
                Window(grid, (top, left), inside, 2 * place[None, None, inside] - 1, network.align_corners)
            )
            total = rows.new_zeros(len(points), rows.shape[1]) if total is None else total
            total[inside] += rows
            count[inside] += 1
        if total is None or not total.isfinite().all():
            raise DataError(
                f"The features of {self.sample.get('img_path')} are not finite. "
                "Check the checkpoint's training log for a NaN loss."
            )
        return total / count


def draw_points(
    model: Any, images: Collection[dict[str, Any]], each: int, void: bool = False
) -> Iterator[ImagePoints]:
    """Up to `each` pixels of every image that has labels. `images` are packed by a test pipeline, with masks.

    With `void`, unlabelled pixels are drawn too, and get the label that follows the classes.
    """
    head, generator, found = model.decode_head, torch.Generator().manual_seed(0), False
    for packed in images:
        mask = _checked_mask(packed["data_samples"], head.num_classes, head.ignore_index)
        labelled = mask != head.ignore_index
        if not labelled.any():
            continue
        if void:
            mask, labelled = mask.where(labelled, head.num_classes), torch.ones_like(labelled)
        positions, areas = _draw(mask, labelled, min(each, int(labelled.sum())), generator)
        height, width = mask.shape
        points = torch.stack([(positions % width + 0.5) / width, (positions // width + 0.5) / height], dim=1)
        batch = model.data_preprocessor({key: [value] for key, value in packed.items()})
        drawn = (values.to(batch["inputs"].device) for values in (points, mask.flatten()[positions], areas))
        found = True
        yield ImagePoints(batch["inputs"], batch["data_samples"][0], mask, *drawn)
    if not found:
        raise DataError(f"No mask has a pixel other than ignore_index={head.ignore_index}. Check the masks.")
