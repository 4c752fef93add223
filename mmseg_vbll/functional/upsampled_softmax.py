"""The softmax of bilinearly resized logits, for training, without a tensor of K×H×W."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from mmseg_vbll.functional.numerics import LOG2_E

# Logits in one band of rows. A CPU's stays in its cache, and a GPU's takes 128 MiB.
_CPU_BAND, _DEVICE_BAND = 2**18, 2**25


@dataclass(frozen=True)
class BilinearResize:
    """From N×K×h×w to N×K×H×W, as `interpolate` does it."""

    size: tuple[int, int]
    align_corners: bool

    def __call__(self, values: Tensor) -> Tensor:
        return interpolate(values, self.size, mode="bilinear", align_corners=self.align_corners)

    def _matrices(self, values: Tensor) -> Iterator[Tensor]:
        """Yield the H×h and W×w resizing matrices. Made on the device, since a copy would wait for it."""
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
                corner = flat.gather(1, (planes + (rows[:, None] * width + columns)).flatten(1))
                total = torch.addcmul(total, corner.view(labels.shape), row_share[:, None] * share)
        return total

    def logsumexp(self, values: Tensor) -> Tensor:
        """LSE over the classes of the resized values, N×H×W."""
        down, across = self._matrices(values)
        # In base 2, for the reason that `quick_exp` gives.
        wide = (values.transpose(1, 2) * LOG2_E).contiguous() @ across.T
        return _RowsLogSumExp2.apply(wide, down) / LOG2_E


def _bands(wide: Tensor, down: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield a slice of the H output rows, the slice of the h rows that it reads, and its N×rows×K×W logits."""
    (target, source), (count, _, classes, width) = down.shape, wide.shape
    step = max(1, (_CPU_BAND if wide.is_cpu else _DEVICE_BAND) // (count * classes * width))
    for top in range(0, target, step):
        rows = slice(top, top + step)
        read = slice(max(top * source // target - 1, 0), (top + step) * source // target + 2)
        yield rows, read, (down[rows, read] @ wide[:, read].flatten(2)).unflatten(2, (classes, width))


class _RowsLogSumExp2(torch.autograd.Function):
    """Resize the rows of N×h×K×W logits by an H×h matrix, and take log₂ Σₖ 2^z.

    The backward pass computes each band again, so that no tensor of N×H×K×W is stored.
    """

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
    def backward(ctx: Any, grad_total: Tensor) -> tuple[Tensor, None]:
        wide, down, total = ctx.saved_tensors
        grad_wide = grad_total.new_zeros(wide.shape)
        with torch.autocast(wide.device.type, enabled=False):
            for rows, read, logits in _bands(wide, down):
                grad_logits = logits.sub_(total[:, rows, None]).exp2_() * grad_total[:, rows, None]
                grad_wide[:, read].flatten(2).add_(down[rows, read].T @ grad_logits.flatten(2))
        return grad_wide, None
