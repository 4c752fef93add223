"""All the projections of a last layer with diagonal covariances, in one pass over the features each way.

N images of P pixels have C features. A matrix has D = C + 1 columns, the last being the bias.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

# Features in one chunk, which then stays in a CPU's cache with its squares.
_CHUNK = 2**18
# With fewer features in an image, the loop over images costs more than it saves.
_LEAST_FEATURES = 2**16


def is_worth_fusing(features: Tensor) -> bool:
    """Whether N×C×H×W features are large maps on a CPU."""
    return features.is_cpu and not torch.compiler.is_compiling() and features.shape[1:].numel() >= _LEAST_FEATURES


def _chunks(features: Tensor, dtype: torch.dtype) -> Iterator[tuple[int, slice, Tensor]]:
    """An image, some of its pixels, and their features."""
    count, pixels, channels = features.shape
    step = max(1, _CHUNK // channels)
    for image, start in itertools.product(range(count), range(0, pixels, step)):
        part = slice(start, start + step)
        yield image, part, features[image, part].to(dtype)


def _unfused(features: Tensor, linear: Tensor, quadratic: Tensor) -> tuple[Tensor, Tensor]:
    columns = features.mT.to(linear.dtype)
    return linear[..., :-1] @ columns + linear[..., -1:], quadratic[:, :-1] @ columns**2 + quadratic[:, -1:]


class _Projections(torch.autograd.Function):
    """`_unfused`, without storing the squares or a gradient of the features for each product."""

    @staticmethod
    def forward(features: Tensor, linear: Tensor, quadratic: Tensor) -> tuple[Tensor, Tensor]:
        count, pixels, _ = features.shape
        first, second = (each.new_empty(count, each.shape[-2], pixels) for each in (linear, quadratic))
        for image, part, rows in _chunks(features, linear.dtype):
            torch.mm(linear[image, :, :-1], rows.T, out=first[image, :, part])
            torch.mm(quadratic[:, :-1], (rows * rows).T, out=second[image, :, part])
        return first.add_(linear[..., -1:]), second.add_(quadratic[:, -1:])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, of_first: Tensor, of_second: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        if torch.is_grad_enabled():  # for second derivatives, which the writes in place below cannot give
            return torch.func.vjp(_unfused, *ctx.saved_tensors)[1]((of_first, of_second))
        features, linear, quadratic = ctx.saved_tensors
        linear, slopes = linear[..., :-1].contiguous(), 2 * quadratic[:, :-1]
        of_features = of_first.new_empty(features.shape) if ctx.needs_input_grad[0] else None
        of_linear, of_quadratic = of_first.new_zeros(linear.shape), of_second.new_zeros(slopes.shape)
        with torch.autocast("cpu", enabled=False):
            for image, part, rows in _chunks(features, linear.dtype):
                first, second = of_first[image, :, part], of_second[image, :, part]
                of_linear[image].addmm_(first, rows)
                of_quadratic.addmm_(second, rows * rows)
                if of_features is not None:
                    of_rows = of_features[image, part].addmm_(second.T, slopes, beta=0)
                    of_rows.mul_(rows).addmm_(first.T, linear[image])
        of_linear = torch.cat([of_linear, of_first.sum(2, keepdim=True)], dim=2)
        return of_features, of_linear, torch.cat([of_quadratic, of_second.sum((0, 2))[:, None]], dim=1)

    @staticmethod
    def jvp(ctx: Any, step: Tensor, *matrix_steps: Tensor) -> tuple[Tensor, Tensor]:
        features, linear, quadratic = ctx.saved_tensors
        first, second = _unfused(features, *matrix_steps)
        step = step.mT.to(linear.dtype)
        return first + linear[..., :-1] @ step, second + 2 * quadratic[:, :-1] @ (features.mT * step)

    @staticmethod
    def vmap(info: Any, in_dims: tuple, *inputs: Tensor) -> tuple[tuple[Tensor, Tensor], tuple[int, int]]:
        return torch.vmap(_unfused, in_dims)(*inputs), (0, 0)


def project_maps(features: Tensor, linear: list[Tensor], quadratic: list[Tensor]) -> list[Tensor]:
    """Multiply N×C×H×W features by each K×D `linear` matrix, and their squares by each `quadratic` one.

    A linear one may differ between images, as N×K×D. Returns an N×K×H×W map for each, of the matrices' type.
    """
    stacked = torch.cat([matrix.expand(len(features), -1, -1) for matrix in linear], dim=1)
    products = _Projections.apply(features.flatten(2).mT, stacked, torch.cat(quadratic))
    return [
        part for each in products for part in each.unflatten(2, features.shape[2:]).split(len(quadratic[0]), 1)
    ]
