"""SegFormer's decoder with each of the three last layers. The stock parameters keep their names.

A 1×1 convolution commutes with resizing, so each level's slice of the fusion runs while that level is small.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from mmcv.cnn import ConvModule
from mmseg.models.decode_heads import SegformerHead
from mmseg.models.utils import resize
from mmseg.registry import MODELS
from scipy import sparse
from torch import Tensor, nn
from torch.nn.functional import conv2d, embedding_bag, linear
from torch.nn.modules.batchnorm import _BatchNorm

from mmseg_vbll.models.heads.bayesian import BayesianHead
from mmseg_vbll.models.resampling import bilinear

# Features in one band, which then stays in a CPU's cache from the fusion to the logits.
_BAND_FEATURES = 2**20


class _SummedUpsampling:
    """Upsample all levels but the first to its size and add them, as one product with a sparse matrix."""

    def __init__(self, sizes: tuple[tuple[int, int], ...], align_corners: bool) -> None:
        (height, self._width), *coarse_sizes = sizes
        blocks = [
            sparse.kron(
                bilinear(rows, height, align_corners), bilinear(columns, self._width, align_corners), "csr"
            )
            for rows, columns in coarse_sizes
        ]
        matrix = sparse.hstack(blocks, format="csr")
        self._offsets, self._indices = torch.tensor(matrix.indptr).long(), torch.tensor(matrix.indices).long()
        self._weights = torch.tensor(matrix.data, dtype=torch.float32)

    def __call__(self, coarse: Tensor, top: int, bottom: int) -> Tensor:
        """Return the pixels×C sum in these rows. `coarse` has the pixels×C of each level, laid end to end."""
        offsets = self._offsets[top * self._width : bottom * self._width + 1]
        taps = slice(int(offsets[0]), int(offsets[-1]))
        starts, weights = offsets[:-1] - taps.start, self._weights[taps]
        return embedding_bag(self._indices[taps], coarse, starts, mode="sum", per_sample_weights=weights)


_summed_upsampling = functools.lru_cache(maxsize=4)(_SummedUpsampling)


def _can_fold(module: Any) -> bool:
    """Whether a ConvModule has no norm or a frozen BatchNorm, and no activation or a ReLU."""
    norm = module.norm
    fixed = norm is None or (isinstance(norm, _BatchNorm) and not norm.training and norm.track_running_stats)
    return fixed and (not module.with_activation or type(module.activate) is nn.ReLU)


def _folded(module: Any) -> tuple[Tensor, Tensor]:
    """The matrix and bias that a 1×1 ConvModule applies before its activation."""
    weight, norm = module.conv.weight.flatten(1), module.norm
    bias = weight.new_zeros(len(weight)) if module.conv.bias is None else module.conv.bias
    if norm is None:
        return weight, bias
    scale = (norm.running_var + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
    return weight * scale[:, None], (bias - norm.running_mean) * scale + (norm.bias if norm.affine else 0)


def _linear_projections(head: SegformerHead) -> nn.ModuleList:
    return nn.ModuleList(ConvModule(width, head.channels, 1, act_cfg=None) for width in head.in_channels)


@MODELS.register_module()
class LinearSegformerHead(SegformerHead):
    """The plain decoder as `transformers` has it: no norm or activation follows a level's projection."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.convs = _linear_projections(self)


class _BayesianSegformerHead(BayesianHead, SegformerHead):
    """SegFormer's decoder before a posterior. With `linear_projections`, it is LinearSegformerHead's."""

    def __init__(self, linear_projections: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if linear_projections:
            self.convs = _linear_projections(self)

    def features(self, inputs: Sequence[Tensor]) -> Tensor:
        levels = self._transform_inputs(inputs)
        fusion = self.fusion_conv
        slices = fusion.conv.weight.split(self.channels, dim=1)
        fused = conv2d(self.convs[0](levels[0]), slices[0], fusion.conv.bias)
        for level, conv, weight in zip(levels[1:], self.convs[1:], slices[1:], strict=True):
            fused += resize(
                conv2d(conv(level), weight),
                size=fused.shape[2:],
                mode=self.interpolate_mode,
                align_corners=self.align_corners,
            )
        return fusion.activate(fusion.norm(fused) if fusion.with_norm else fused)

    def feature_bands(self, inputs: Sequence[Tensor]) -> Iterator[Tensor]:
        """Yield φ in bands of rows. For one image on a CPU, BatchNorm is folded into the weights."""
        levels = [level.movedim(1, -1) for level in self._transform_inputs(inputs)]
        modules = [*self.convs, self.fusion_conv]
        is_stock = self.interpolate_mode == "bilinear" and len(levels) > 1 and all(map(_can_fold, modules))
        # An exported graph serves every size, and the sparse matrix below serves one.
        alone_on_cpu = not torch.compiler.is_compiling() and levels[0].is_cpu and len(levels[0]) == 1
        if not (is_stock and alone_on_cpu and self.conv_seg.weight.dtype == torch.float32):
            yield from super().feature_bands(inputs)
            return
        *projections, (fusion, bias) = map(_folded, modules)
        slices = fusion.split(self.channels, dim=1)

        def fuse_level(index: int, pixels: Tensor) -> Tensor:
            """Return a level's pixels×C term of the fusion. The first level's has the bias."""
            rows, (weight, shift) = pixels.flatten(0, 2), projections[index]
            if self.convs[index].with_activation:
                return linear(linear(rows, weight, shift).relu_(), slices[index], None if index else bias)
            return linear(rows, slices[index] @ weight, linear(shift, slices[index], None if index else bias))

        coarse = torch.cat([fuse_level(index, level) for index, level in enumerate(levels) if index]).float()
        upsample = _summed_upsampling(tuple(level.shape[1:3] for level in levels), self.align_corners)
        _, height, width, _ = levels[0].shape
        step = max(1, _BAND_FEATURES // (width * self.channels))
        for top in range(0, height, step):
            fused = upsample(coarse, top, top + step).add_(fuse_level(0, levels[0][:, top : top + step]))
            yield fused.relu_().view(1, -1, width, self.channels).movedim(-1, 1)


@MODELS.register_module()
class VBLLSegformerHead(_BayesianSegformerHead):
    """A point estimate of the noise. Priors: `prior_scale`, `wishart_scale`, `dof`."""

    variant = "vbll"


@MODELS.register_module()
class TVBLLSegformerHead(_BayesianSegformerHead):
    """An inverse Gamma posterior on the noise. Priors: `prior_scale`, `wishart_scale`, `dof`."""

    variant = "t-vbll"


@MODELS.register_module()
class HetVBLLSegformerHead(_BayesianSegformerHead):
    """Noise that depends on the pixel. Priors: `prior_scale`, `noise_prior_scale`."""

    variant = "het-vbll"
