"""A network's input that is made one window at a time, since all of it would not fit in memory."""

import math
from collections.abc import Callable
from typing import Any

import torch
from mmseg.models import SegDataPreProcessor
from mmseg.structures import SegDataSample
from torch import Tensor
from torch.nn.functional import pad


def works_by_pixel(preprocessor: Any) -> bool:
    """Whether it is mmseg's, which treats a window as it does the whole image, apart from the padding."""
    return type(preprocessor).forward is SegDataPreProcessor.forward


class LazyInput:
    """Stands in for a preprocessed 1×C×H×W tensor in WindowPlan.

    Args:
        read: gives these rows and columns as the test pipeline packs them, C×h×w.
        size: the height and width that `read` covers.
        preprocessor: one that `works_by_pixel`.
        least_side: a shorter side is padded to this, with zeros.
    """

    def __init__(
        self, read: Callable[[slice, slice], Tensor], size: tuple[int, int], preprocessor: Any, least_side: int
    ) -> None:
        self._read, self._size, self._preprocessor = read, size, preprocessor
        settings = preprocessor.test_cfg or {}
        unit, least = settings.get("size_divisor") or 1, settings.get("size") or size
        padded = [max(unit * math.ceil(side / unit), wanted) for side, wanted in zip(size, least, strict=True)]
        self._fill = preprocessor.pad_val if settings else 0
        self.shape = torch.Size([1, -1, *(max(side, least_side) for side in padded)])
        self.device = torch.device(preprocessor.device)
        self.is_cpu = self.device.type == "cpu"

    def __getitem__(self, index: tuple[slice, slice, slice, slice]) -> Tensor:
        rows, columns = index[2:]
        # A window may lie wholly in the padding.
        inside = [slice(min(s.start, n - 1), min(s.stop, n)) for s, n in zip(index[2:], self._size, strict=True)]
        window = self._preprocessor(dict(inputs=[self._read(*inside)], data_samples=[SegDataSample()]))["inputs"]
        window = window[:, :, : max(inside[0].stop - rows.start, 0), : max(inside[1].stop - columns.start, 0)]
        lacking = (columns.stop - columns.start - window.shape[3], rows.stop - rows.start - window.shape[2])
        return pad(window, (0, lacking[0], 0, lacking[1]), value=self._fill)
