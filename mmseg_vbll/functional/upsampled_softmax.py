"""The softmax of bilinearly resized logits, for training, without a tensor of K×H×W."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

# Logits in one band of rows. A CPU's stays in its cache, and a GPU's takes 128 MiB.
_CPU_BAND, _DEVICE_BAND = 2**18, 2**25
_LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class BilinearResize:
    """From N×K×h×w to N×K×H×W, as `interpolate` does it."""

    size: tuple[int, int]
    align_corners: bool

    def __call__(self, values: Tensor) -> Tensor:
        return interpolate(values, self.size, mode="bilinear", align_corners=self.align_corners)

    def _matrices(self, values: Tensor) -> Iterator[Tensor]:
        """H×h, and then W×w. They are made on the device, since a copy from the host would wait for it."""
        for source, target in zip(values.shape[2:], self.size, strict=True):
            identity = torch.eye(source, dtype=values.dtype, device=values.device)[None]
            yield interpolate(identity, target, mode="linear", align_corners=self.align_corners)[0].T

    def at_labels(self, values: Tensor, labels: Tensor) -> Tensor:
        """Each pixel's resized value of its own class, N×H×W, from its four neighbours alone."""
        height, width = values.shape[2:]
        down, across = (matrix.topk(min(2, matrix.shape[1])) for matrix in self._matrices(values))
        flat, planes, total = values.flatten(1), labels * (height * width), values.new_zeros(())
        for rows, row_share in zip(down.indices.T, down.values.T, strict=True):
            for columns, share in zip(across.indices.T, across.values.T, strict=True):
                found = flat.gather(1, (planes + (rows[:, None] * width + columns)).flatten(1))
                total = torch.addcmul(total, found.view(labels.shape), row_share[:, None] * share)
        return total

    def logsumexp(self, values: Tensor) -> Tensor:
        """LSE over the classes of the resized values, N×H×W."""
        down, across = self._matrices(values)
        # In base 2, for the reason that `quick_exp` gives.
        wide = (values.transpose(1, 2) * _LOG2_E).contiguous() @ across.T
        return _RowsLogSumExp2.apply(wide, down) / _LOG2_E


def _bands(wide: Tensor, down: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """Some of the H rows, those of the h rows that they read, and their N×rows×K×W logits."""
    (target, source), (count, _, classes, width) = down.shape, wide.shape
    step = max(1, (_CPU_BAND if wide.is_cpu else _DEVICE_BAND) // (count * classes * width))
    for top in range(0, target, step):
        rows = slice(top, top + step)
        read = slice(max(top * source // target - 1, 0), (top + step) * source // target + 2)
        yield rows, read, (down[rows, read] @ wide[:, read].flatten(2)).unflatten(2, (classes, width))


class _RowsLogSumExp2(torch.autograd.Function):
    """Resize the rows of N×h×K×W logits by an H×h matrix, and take log₂ Σₖ 2^z. Each band is made twice."""

    @staticmethod
    def forward(wide: Tensor, down: Tensor) -> Tensor:
        total = wide.new_empty(len(wide), len(down), wide.shape[3])
        for rows, _, logits in _bands(wide, down):
            top = logits.amax(2, keepdim=True)
            total[:, rows] = logits.sub_(top).exp2_().sum(2).log2_().add_(top[:, :, 0])
        return total

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs, output)

    @staticmethod
    def backward(ctx: Any, of_total: Tensor) -> tuple[Tensor, None]:
        wide, down, total = ctx.saved_tensors
        of_wide = of_total.new_zeros(wide.shape)
        with torch.autocast(wide.device.type, enabled=False):
            for rows, read, logits in _bands(wide, down):
                of_logits = logits.sub_(total[:, rows, None]).exp2_() * of_total[:, rows, None]
                of_wide[:, read].flatten(2).add_(down[rows, read].T @ of_logits.flatten(2))
        return of_wide, None
