"""Resample the windows' low-resolution outputs to the original image, a band of rows at a time.

Upsampling, averaging overlaps, unpadding, unflipping and resizing are all linear, and act on rows and columns
separately. So one sparse matrix for each axis does them all, with no intermediate result.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import embedding_bag

# Bands that share one pass along the columns.
_BLOCK_ROWS = 64


def bilinear(source: int, target: int, align_corners: bool) -> sparse.csr_array:
    """The target×source matrix that bilinear `interpolate` applies along one axis."""
    index = np.arange(target)
    if align_corners:
        place = index * (source - 1) / max(target - 1, 1)
    else:
        place = ((index + 0.5) * source / target - 0.5).clip(0, source - 1)
    before = place.astype(int)
    after, share = np.minimum(before + 1, source - 1), place - before
    matrix = sparse.csr_array(
        (np.r_[1 - share, share], (np.r_[index, index], np.r_[before, after])), (target, source)
    )
    matrix.eliminate_zeros()
    return matrix


class SparseMatrix:
    """A sparse matrix, ready to multiply tensors on one device."""

    def __init__(self, matrix: sparse.csr_array, like: Tensor) -> None:
        self._bounds = matrix.indptr
        self._index, self._offsets = (
            like.new_tensor(part, dtype=torch.long) for part in (matrix.indices, matrix.indptr)
        )
        self._weights = like.new_tensor(matrix.data)

    def __call__(self, table: Tensor, start: int = 0, stop: int | None = None) -> Tensor:
        """Rows `start` to `stop` of the product with a matrix."""
        stop = len(self._bounds) - 1 if stop is None else min(stop, len(self._bounds) - 1)
        taps = slice(self._bounds[start], self._bounds[stop])
        offsets = self._offsets[start:stop] - taps.start
        return embedding_bag(self._index[taps], table, offsets, mode="sum", per_sample_weights=self._weights[taps])


@dataclass(frozen=True)
class Axis:
    """How one axis of an image was resized, flipped, padded and cut into windows.

    Attributes:
        original: the length in the file.
        flipped: whether the pipeline mirrored it.
        padding: the pixels added before and after.
        starts: where each window begins. The last one ends at the edge.
        extent: the length of a window.
    """

    original: int
    flipped: bool
    padding: tuple[int, int]
    starts: tuple[int, ...]
    extent: int

    @property
    def length(self) -> int:
        """The length after resizing and padding."""
        return self.starts[-1] + self.extent

    def to_input(self, shares: Tensor) -> Tensor:
        """Convert positions from 0 to 1 in the original image to pixels of the network's input."""
        return self.padding[0] + (1 - shares if self.flipped else shares) * (self.length - sum(self.padding))


@functools.lru_cache(maxsize=32)
def _resampling_matrix(axis: Axis, coarse: int, align_corners: bool) -> sparse.csr_array:
    """The matrix from the windows' outputs, each `coarse` long and concatenated, to the original pixels."""
    length = axis.length
    placed = sparse.hstack([sparse.eye(length, axis.extent, -start) for start in axis.starts], format="csr")
    averaged = sparse.diags(1 / (placed @ np.ones(placed.shape[1]))) @ placed
    upsampled = sparse.block_diag([bilinear(coarse, axis.extent, align_corners)] * len(axis.starts))
    kept = np.arange(axis.padding[0], length - axis.padding[1])[:: -1 if axis.flipped else 1]
    return sparse.csr_array(
        bilinear(len(kept), axis.original, align_corners) @ (averaged @ upsampled).tocsr()[kept]
    )


def resampled_bands(
    strip: Callable[[int], Tensor], rows: Axis, columns: Axis, align_corners: bool, band_rows: int
) -> Iterator[tuple[slice, Tensor]]:
    """Yield each band's slice of the image's rows, and its values as rows×C×columns.

    `strip(top)` computes the windows that start at that row, side by side, as columns×rows×C. A strip is
    dropped once the bands have passed it, so memory does not grow with the image's height.
    """
    strips = {0: strip(0)}
    coarse_width, coarse_height, channels = strips[0].shape
    across = SparseMatrix(
        _resampling_matrix(columns, coarse_width // len(columns.starts), align_corners), strips[0]
    )
    down = _resampling_matrix(rows, coarse_height, align_corners)
    block_rows = band_rows * max(1, _BLOCK_ROWS // band_rows)
    for first in range(0, rows.original, block_rows):
        block = down[first : first + block_rows]
        used = np.unique(block.indices)
        owners, lines = np.divmod(used, coarse_height)
        strips = {owner: strips[owner] for owner in strips if owner in owners}
        pieces = []
        for owner in np.unique(owners).tolist():
            if owner not in strips:
                strips[owner] = strip(rows.starts[owner])
            # Counted from the end, which stays in place when the top is cut off.
            own = lines[owners == owner] - coarse_height
            pieces.append(strips[owner][:, own.tolist()])
            if not rows.flipped and -3 * own[0] < strips[owner].shape[1]:
                strips[owner] = strips[owner][:, own[0] :].clone()
        wide = across(torch.cat(pieces, dim=1).flatten(1))
        table, sums = wide.T.contiguous().view(len(used), -1), SparseMatrix(block[:, used], wide)
        for start in range(0, block.shape[0], band_rows):
            band = sums(table, start, start + band_rows).unflatten(1, (channels, -1))
            yield slice(first + start, first + start + len(band)), band
