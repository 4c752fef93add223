"""Draw labelled pixels from images, and read a network's values at them.

P counts pixels, C channels and K classes.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from mmseg.structures import SegDataSample
from torch import Tensor
from torch.nn.functional import grid_sample

from mmseg_vbll.errors import DataError
from mmseg_vbll.fitting.feature_cache import cached_features
from mmseg_vbll.fitting.strokes import pixel_weights
from mmseg_vbll.labels.checks import is_sparse
from mmseg_vbll.models import UncertaintyEncoderDecoder
from mmseg_vbll.models.windows import NetworkInput, WindowPlan

#: The number of training pixels that the novelty score is fitted on.
NOVELTY_PIXELS = 2**15


class PackedImages(Protocol):
    """Images as a test pipeline packs them, each with its mask."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[dict[str, Any]]: ...


@dataclass(frozen=True)
class PixelSample:
    """A weighted sample of pixels. Each image's pixels are consecutive, and in random order.

    Attributes:
        features: P×C.
        labels: the P classes.
        weights: how many of its image's pixels each stands for.
        images: the index of each pixel's image.
    """

    features: Tensor
    labels: Tensor
    weights: Tensor
    images: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor | slice) -> "PixelSample":
        # On a CPU, index_select is several times faster than indexing.
        features = self.features[rows] if isinstance(rows, slice) else self.features.index_select(0, rows)
        return PixelSample(features, self.labels[rows], self.weights[rows], self.images[rows])

    def rows_from(self, images: Tensor) -> Tensor:
        """Return the indices of the pixels that come from these images."""
        return torch.isin(self.images, images).nonzero()[:, 0]

    def normalised(self) -> "PixelSample":
        """Scale the weights to a mean of 1, as a loss needs them."""
        return replace(self, weights=self.weights / self.weights.mean())


@dataclass(frozen=True)
class SampledImage:
    """An image's mask, and the points drawn from it.

    Attributes:
        index: its position among the images.
        mask: H×W labels, on the CPU. Void is K.
        sparse: whether the labels are only strokes or points.
        points: P×2, as (x, y) from 0 to 1 across the image.
    """

    index: int
    mask: Tensor
    sparse: bool
    points: Tensor


@dataclass(frozen=True)
class Window:
    """One of a network's windows on an image, and the points that lie in it.

    Attributes:
        corner: its top and left in `plan`.
        indices: which of the image's points it holds.
        grid: those points, as a 1×1×P×2 `grid_sample` grid.
    """

    network: UncertaintyEncoderDecoder
    image: SampledImage
    inputs: NetworkInput
    plan: WindowPlan
    corner: tuple[int, int]
    indices: Tensor
    grid: Tensor

    @property
    def windows_in_image(self) -> int:
        return len(self.plan.rows.starts) * len(self.plan.columns.starts)

    def run_backbone(self) -> list[Tensor]:
        """Return the 1×C×h×w maps of each level."""
        return self.network.extract_feat(self.plan.window(self.inputs, *self.corner))

    def at_points(self, maps: Tensor) -> Tensor:
        """Interpolate 1×C×h×w maps of the window at its points. Returns P×C."""
        return grid_sample(maps.float(), self.grid, "bilinear", "border", self.network.align_corners)[0, :, 0].T

    def class_shares(self, size: torch.Size) -> Tensor:
        """Cut the window into h×w patches, and return the share of each class in each, as (h·w)×K.

        A patch with a void pixel gets zeros. Strokes fill no patch, so in a sparse mask void is just not counted.
        """
        mask, classes = self.image.mask, self.network.num_classes
        axes, patch_indices = (self.plan.rows, self.plan.columns), []
        for axis, start, patches, pixels in zip(axes, self.corner, size, mask.shape, strict=True):
            centres = axis.to_input((torch.arange(pixels) + 0.5) / pixels)
            patch_indices.append(((centres - start) * patches / axis.extent).floor().long())
        rows, columns = ((index >= 0) & (index < end) for index, end in zip(patch_indices, size, strict=True))
        patch = patch_indices[0][rows, None] * size[1] + patch_indices[1][columns]
        bins = patch * (classes + 1) + mask[rows][:, columns]
        counts = torch.bincount(bins.flatten(), minlength=size.numel() * (classes + 1)).view(-1, classes + 1)
        labelled = counts[:, :-1] if self.image.sparse else counts[:, :-1] * (counts[:, -1:] == 0)
        return labelled / labelled.sum(1, keepdim=True).clamp(min=1)


def nearest_rows(maps: Sequence[Tensor], grid: Tensor, align_corners: bool) -> Tensor:
    """Sample N×C×h×w maps at an N×1×P×2 `grid_sample` grid. Returns (N·P)×ΣC, with the channels concatenated."""
    # In half precision the grid would point at other pixels.
    sampled = [grid_sample(values.float(), grid, "nearest", "border", align_corners) for values in maps]
    return torch.cat(sampled, dim=1).movedim(1, -1).flatten(0, 2)


def _checked_mask(sample: SegDataSample, classes: int, ignore_index: int) -> Tensor:
    """Return the sample's H×W labels on the CPU, with void as K."""
    labels: Tensor = sample.gt_sem_seg.data[0].cpu()
    name = sample.get("seg_map_path", "A mask")
    if labels.shape != sample.ori_shape[:2]:
        raise DataError(
            f"{name} is {tuple(labels.shape)}, but its image is {tuple(sample.ori_shape)}. "
            "Give them one size, and load the masks after any resizing in the test pipeline."
        )
    labelled = labels != ignore_index
    stray = labels[labelled & ((labels < 0) | (labels >= classes))]
    if len(stray):
        raise DataError(
            f"{name} holds label {int(stray[0])}, but the model has {classes} classes (0–{classes - 1}, "
            f"{ignore_index} ignored). Use the dataset settings that the model was trained with."
        )
    return labels.where(labelled, classes)


def _draw(mask: Tensor, worth: Tensor, limit: int, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Draw up to `limit` pixels by stratified sampling. Returns P×2 points, their labels and their weights.

    `worth` is H×W: how many pixels each counts as. A class's share of the draw goes with the square root of its
    total, so that rare classes are seen.
    """
    positions = worth.flatten().nonzero()[:, 0]
    labels, worth = mask.flatten()[positions], worth.flatten()[positions].double()
    # A click is drawn many times, since one heavy row would seldom be in a batch.
    count = min(limit, max(len(positions), int(min(limit / mask.numel(), 1) * worth.sum())))
    density = worth * torch.bincount(labels, worth).rsqrt()[labels]
    cumulative = density.cumsum(0)
    quantiles = (torch.arange(count) + torch.rand(count, generator=generator, dtype=torch.float64)) / count
    chosen = torch.searchsorted(cumulative, quantiles * cumulative[-1]).clamp(max=len(positions) - 1)
    # Shuffled, so that the first few are a fair sample too.
    chosen = chosen[torch.randperm(count, generator=generator)]
    (height, width), positions = mask.shape, positions[chosen]
    points = torch.stack([(positions % width + 0.5) / width, (positions // width + 0.5) / height], dim=1)
    return points, labels[chosen], (cumulative[-1] / count * worth[chosen] / density[chosen]).float()


def _windows(network: UncertaintyEncoderDecoder, image: SampledImage, batch: dict[str, Any]) -> Iterator[Window]:
    """Yield the windows that hold any of the points. `batch` is the preprocessed image."""
    plan = WindowPlan.of_sample(batch["inputs"], batch["data_samples"][0]).for_network(network)
    inputs = NetworkInput.of_tensor(batch["inputs"])
    x, y = image.points.unbind(1)
    points = torch.stack([plan.columns.to_input(x), plan.rows.to_input(y)], dim=1)
    extent = points.new_tensor([plan.columns.extent, plan.rows.extent])
    for top, left in itertools.product(plan.rows.starts, plan.columns.starts):
        local = points - points.new_tensor([left, top])
        indices = ((local >= 0) & (local <= extent)).all(1).nonzero()[:, 0]
        if len(indices):
            fractions = (local - 0.5) / (extent - 1).clamp(min=1) if network.align_corners else local / extent
            yield Window(
                network, image, inputs, plan, (top, left), indices, 2 * fractions[None, None, indices] - 1
            )


def _average(windows: Iterator[Window], read: Callable[[Window], Tensor]) -> Tensor:
    """Return what `read` gives at each of an image's points, averaged over overlapping windows as logits are."""
    for number, window in enumerate(windows):
        rows, points = read(window), len(window.image.points)
        if number == 0:
            total, overlaps = rows.new_zeros(points, rows.shape[1]), rows.new_zeros(points, 1)
        total[window.indices] += rows
        overlaps[window.indices] += 1
    return total.div_(overlaps)


@torch.no_grad()
@cached_features()
def sample_pixels(
    model: UncertaintyEncoderDecoder,
    images: PackedImages,
    per_image: int,
    read: Callable[[Window], Tensor],
    networks: Sequence[UncertaintyEncoderDecoder] = (),
    with_void: bool = False,
) -> PixelSample:
    """Draw pixels from every image that has labels, and run the windows that hold them. The draw is repeatable.

    Args:
        model: preprocesses the images.
        images: what to draw from.
        per_image: the most pixels to draw from one image.
        read: returns the P×C features of a window's points.
        networks: whose windows to read, in place of the model's. Their features are concatenated.
        with_void: draw unlabelled pixels too, with the label K.
    """
    classes, ignore_index = model.decode_head.num_classes, model.decode_head.ignore_index
    generator, device = torch.Generator().manual_seed(0), model.decode_head.conv_seg.weight.device
    features: Tensor | None = None
    count, labels, weights, indices = 0, [], [], []
    for index, packed in enumerate(images):
        mask = _checked_mask(packed["data_samples"], classes, ignore_index)
        labelled = mask < classes
        if not labelled.any():
            continue
        sparse, worth = is_sparse(mask.numpy(), classes), labelled | with_void
        strokes = labelled.numpy() if sparse else packed["data_samples"].get("stroke_pixels")
        if strokes is not None and not with_void:
            worth = pixel_weights(mask, classes, strokes)
        points, point_labels, point_weights = _draw(mask, worth, per_image, generator)
        image = SampledImage(index, mask, sparse, points.to(device))
        batch = model.data_preprocessor({key: [value] for key, value in packed.items()})
        rows = torch.cat([_average(_windows(each, image, batch), read) for each in networks or [model]], dim=1)
        if not rows.isfinite().all():
            raise DataError(
                f"The features of {packed['data_samples'].get('img_path')} are not finite. "
                "Check the checkpoint's training log for a NaN loss."
            )
        # Filled in place, since concatenating would need the memory twice.
        if features is None:
            features = rows.new_empty(per_image * len(images), rows.shape[1])
        features[count : count + len(rows)] = rows
        count += len(rows)
        labels.append(point_labels)
        weights.append(point_weights)
        indices.append(torch.full_like(point_labels, index))
    if features is None:
        raise DataError(f"No mask has a pixel other than ignore_index={ignore_index}. Check the masks.")
    return PixelSample(features[:count], *(torch.cat(parts).to(device) for parts in (labels, weights, indices)))
