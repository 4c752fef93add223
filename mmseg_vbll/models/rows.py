"""Full-resolution maps that exist only a band of rows at a time.

Het-VBLL has four moments for each class: 640 MB for one Cityscapes frame, were they held whole.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import interpolate


@dataclass(frozen=True)
class Rows:
    """A 1×C×H×W map. `read(start, stop)` computes those rows of it."""

    height: int
    width: int
    read: Callable[[int, int], Tensor]

    @classmethod
    def of(cls, values: Tensor) -> "Rows":
        return cls(values.shape[2], values.shape[3], lambda start, stop: values[:, :, start:stop])

    def resized(self, height: int, width: int, align_corners: bool) -> "Rows":
        """As bilinear `interpolate` of the whole map."""
        if (height, width) == (self.height, self.width):
            return self
        index = torch.arange(height, dtype=torch.float64)
        if align_corners:
            source = index * (self.height - 1) / max(height - 1, 1)
        else:
            source = ((index + 0.5) * self.height / height - 0.5).clamp(min=0)
        upper = source.long()
        lower = (upper + 1).clamp(max=self.height - 1)

        def read(start: int, stop: int) -> Tensor:
            first, last = int(upper[start]), int(lower[stop - 1])
            band = self.read(first, last + 1)
            band = interpolate(band, (band.shape[2], width), mode="bilinear", align_corners=align_corners)
            above, below = (
                band.index_select(2, (row[start:stop] - first).to(band.device)) for row in (upper, lower)
            )
            return torch.lerp(above, below, source[start:stop, None].frac().to(band))

        return Rows(height, width, read)

    def cropped(self, left: int, right: int, top: int, bottom: int) -> "Rows":
        """Without that many pixels on each side."""
        return Rows(
            self.height - top - bottom,
            self.width - left - right,
            lambda start, stop: self.read(start + top, stop + top)[..., left : self.width - right],
        )

    def flipped(self, direction: str) -> "Rows":
        """Mirrored as mmcv's RandomFlip does: 'horizontal', 'vertical' or 'diagonal' (both)."""
        dims = {"horizontal": [3], "vertical": [2], "diagonal": [2, 3]}[direction]

        def read(start: int, stop: int) -> Tensor:
            if 2 in dims:
                start, stop = self.height - stop, self.height - start
            return self.read(start, stop).flip(dims)

        return Rows(self.height, self.width, read)


def average_windows(windows: Sequence[tuple[int, int, Rows]], height: int, width: int) -> Rows:
    """One map from windows, each with its top and left, that cover it. Overlaps are averaged."""
    if len(windows) == 1:
        return windows[0][2]

    def read(start: int, stop: int) -> Tensor:
        pieces = []
        for top, left, window in windows:
            first, last = max(start, top), min(stop, top + window.height)
            if first < last:
                place = (..., slice(first - start, last - start), slice(left, left + window.width))
                pieces.append((place, window.read(first - top, last - top)))
        like = pieces[0][1]
        total, count = (
            like.new_zeros(1, like.shape[1], stop - start, width),
            like.new_zeros(stop - start, width),
        )
        for place, piece in pieces:
            total[place] += piece
            count[place] += 1
        return total / count

    return Rows(height, width, read)
