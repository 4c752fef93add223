"""The fusion of SegFormer's decoder, for training on a CPU.

There, making a tensor of the feature map's size costs ten times as much as a pass over it. The plain form makes
nine before the fusion's norm, forward and backward, and this makes one.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.nn.modules.batchnorm import _BatchNorm

from mmseg_vbll.models.tiling.resampling import SparseMatrix, bilinear

# Features in one band, which then stays in the cache.
_BAND_FEATURES = 2**19


@functools.lru_cache(maxsize=4)
def upsampling(sizes: tuple[tuple[int, int], ...], align_corners: bool, transposed: bool = False) -> SparseMatrix:
    """From the pixels of all levels but the first, laid end to end, to their sum at the first one's size."""
    (height, width), *coarse = sizes
    parts = [
        sparse.kron(bilinear(h, height, align_corners), bilinear(w, width, align_corners), "csr")
        for h, w in coarse
    ]
    matrix = sparse.hstack(parts, format="csr")
    return SparseMatrix(matrix.T.tocsr() if transposed else matrix, torch.empty(0, dtype=torch.float32))


def can_fuse(head: Any, levels: Sequence[Tensor]) -> bool:
    """Whether this is a float32 training step on a CPU, of the stock decoder with one process's BatchNorm."""

    def is_usual(module: Any) -> bool:
        norm = module.norm
        learns = isinstance(norm, _BatchNorm) and norm.training and norm.affine and norm.track_running_stats
        is_local = learns and not isinstance(norm, nn.SyncBatchNorm) and norm.momentum is not None
        return is_local and module.with_activation and type(module.activate) is nn.ReLU

    if not head.training or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling():
        return False
    # BatchNorm has its own error for a single pixel.
    fits = all(level.is_cpu and level.dtype == torch.float32 and level[:, 0].numel() > 1 for level in levels)
    is_bilinear = head.interpolate_mode == "bilinear" and len(levels) > 1
    return fits and is_bilinear and head.fusion_conv.conv.bias is None and all(map(is_usual, head.convs))


def _normalised_projection(module: Any, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The centred N×P×C pixels, and the matrix and bias that do a ConvModule's convolution and BatchNorm to them.

    The batch statistics of the wide output follow from the covariance of the narrow input.
    """
    weight, norm, centre = module.conv.weight.flatten(1), module.norm, pixels.mean((0, 1))
    centred = pixels - centre
    rows = centred.flatten(0, 1)
    variance = ((weight @ (rows.T @ rows)) * weight).sum(1).clamp(min=0) / len(rows)
    with torch.no_grad():
        norm.running_mean.lerp_(weight @ centre, norm.momentum)
        norm.running_var.lerp_(variance * len(rows) / (len(rows) - 1), norm.momentum)
        norm.num_batches_tracked += 1
    return centred, weight * (norm.weight * (variance + norm.eps).rsqrt())[:, None], norm.bias


def _bands(pixels: Tensor, weight: Tensor, bias: Tensor) -> Iterator[tuple[int, slice, Tensor]]:
    """An image, some of its pixels, and their projection after the ReLU."""
    step = max(1, _BAND_FEATURES // len(weight))
    for image in range(len(pixels)):
        for start in range(0, pixels.shape[1], step):
            part = slice(start, start + step)
            yield image, part, linear(pixels[image, part], weight, bias).relu_()


class _FirstLevel(torch.autograd.Function):
    """The first level's projection and its slice of the fusion, plus the upsampled others. N×P×C."""

    @staticmethod
    def forward(
        pixels: Tensor, weight: Tensor, bias: Tensor, fusion: Tensor, coarse: Tensor, grid: tuple
    ) -> Tensor:
        fused, upsample = pixels.new_empty(*pixels.shape[:2], len(fusion)), upsampling(*grid)
        for image, part, hidden in _bands(pixels, weight, bias):
            fused[image, part] = upsample(coarse[image].detach(), part.start, part.stop).addmm_(hidden, fusion.T)
        return fused

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:4])
        ctx.grid = inputs[-1]

    @staticmethod
    def backward(ctx: Any, of_fused: Tensor) -> tuple[Tensor | None, ...]:
        pixels, weight, bias, fusion = ctx.saved_tensors
        of_pixels, grad_weight, of_bias, of_fusion = map(torch.zeros_like, (pixels, weight, bias, fusion))
        of_fused = of_fused.contiguous()
        for image, part, hidden in _bands(pixels, weight, bias):
            of_fusion.addmm_(of_fused[image, part].T, hidden)
            of_hidden = torch.ops.aten.threshold_backward(of_fused[image, part] @ fusion, hidden, 0)
            grad_weight.addmm_(of_hidden.T, pixels[image, part])
            of_bias += of_hidden.sum(0)
            of_pixels[image, part] = of_hidden @ weight
        of_coarse = torch.stack([upsampling(*ctx.grid, True)(image) for image in of_fused])
        return of_pixels, grad_weight, of_bias, of_fusion, of_coarse, None


def fuse(head: Any, levels: Sequence[Tensor]) -> Tensor:
    """The N×C×h×w output of the fusion's convolution. It updates the running statistics of `head.convs`."""
    slices = head.fusion_conv.conv.weight.flatten(1).split(head.channels, dim=1)
    first, *others = (
        _normalised_projection(module, level.movedim(1, -1).flatten(1, 2))
        for module, level in zip(head.convs, levels, strict=True)
    )
    shares = [linear(linear(*level).relu(), weight) for level, weight in zip(others, slices[1:], strict=True)]
    grid = tuple(level.shape[2:] for level in levels), head.align_corners
    fused = _FirstLevel.apply(*first, slices[0], torch.cat(shares, dim=1), grid)
    return fused.unflatten(1, levels[0].shape[2:]).movedim(-1, 1)
