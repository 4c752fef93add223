"""Resample the windows' low-resolution outputs to the original image, a tile at a time.

Upsampling, averaging overlaps, unpadding, unflipping and resizing are all linear, and act on rows and columns
separately. So one sparse matrix for each axis does them all. A tile takes a small dense block of each,
or for the GPU kernels the non-zero entries. Both stay on the device for later images of the same size.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor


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


@dataclass(frozen=True)
class Axis:
    """How one axis of an image was resized, flipped, padded and cut into windows.

    Attributes:
        original: the length in the file.
        flipped: whether the pipeline mirrored it.
        padding: the pixels before and after the image, from the first window's start to the last one's end.
        starts: where each window begins in the network's input. The last one ends at the edge.
        extent: the length of a window.
        blend: whether a window's weight falls towards its edges, so that overlaps leave no seam.
        resized: for a `part` of a longer axis: the whole's length after and before resizing, and where the part
            starts in each.
    """

    original: int
    flipped: bool
    padding: tuple[int, int]
    starts: tuple[int, ...]
    extent: int
    blend: bool = False
    resized: tuple[int, int, int, int] | None = None

    @property
    def length(self) -> int:
        """The length after resizing and padding."""
        return self.starts[-1] + self.extent - self.starts[0]

    def to_input(self, shares: Tensor) -> Tensor:
        """Convert positions from 0 to 1 in the original image to pixels of the network's input."""
        return self.padding[0] + (1 - shares if self.flipped else shares) * (self.length - sum(self.padding))

    def part(self, span: slice) -> "Axis":
        """Only the windows that cover `span` of the original pixels. They give there what all windows give."""
        scaled, original = self.length - sum(self.padding), self.original
        margin = 0 if scaled == original else 2 + scaled // original
        low = max(span.start * scaled // original - margin, 0)
        high = min(span.stop * scaled // original + margin, scaled)
        start, stop = (
            self.padding[0] + end for end in ((scaled - high, scaled - low) if self.flipped else (low, high))
        )
        starts = tuple(first for first in self.starts if start - self.extent < first < stop)
        return replace(
            self,
            original=span.stop - span.start,
            # The rest of those windows is dropped, as padding is.
            padding=(start - starts[0], starts[-1] + self.extent - stop),
            starts=starts,
            resized=(scaled, original, low, span.start),
        )


def _resampling_matrix(axis: Axis, coarse: int, align_corners: bool) -> sparse.csr_array:
    """The matrix from the windows' outputs, each `coarse` long and concatenated, to the original pixels."""
    length = axis.length
    shifts = (axis.starts[0] - start for start in axis.starts)
    placed = sparse.hstack([sparse.eye(length, axis.extent, shift) for shift in shifts], format="csr")
    if axis.blend and len(axis.starts) > 1:
        centres = np.arange(axis.extent) + 0.5
        placed = placed @ sparse.diags(np.tile(np.minimum(centres, centres[::-1]), len(axis.starts)))
    averaged = sparse.diags(1 / (placed @ np.ones(placed.shape[1]))) @ placed
    upsampled = sparse.block_diag([bilinear(coarse, axis.extent, align_corners)] * len(axis.starts))
    kept = np.arange(axis.padding[0], length - axis.padding[1])[:: -1 if axis.flipped else 1]
    source, target, first, start = axis.resized or (len(kept), axis.original, 0, 0)
    resizing = bilinear(source, target, align_corners)[start : start + axis.original, first : first + len(kept)]
    return sparse.csr_array(resizing @ (averaged @ upsampled).tocsr()[kept])


@functools.lru_cache(maxsize=32)
def _is_identity(axis: Axis, coarse: int, align_corners: bool) -> bool:
    matrix = _resampling_matrix(axis, coarse, align_corners)
    return matrix.shape[0] == matrix.shape[1] and bool((matrix.diagonal() == 1).all())


def _parts(
    axis: Axis, coarse: int, align_corners: bool, step: int
) -> Iterator[tuple[slice, np.ndarray, sparse.csr_array]]:
    """Each `step` pixels of the original axis, the coarse lines that they use, and the matrix from those."""
    matrix = _resampling_matrix(axis, coarse, align_corners)
    for start in range(0, axis.original, step):
        part = matrix[start : start + step]
        used = np.unique(part.indices)
        yield slice(start, start + part.shape[0]), used, part[:, used]


@functools.lru_cache(maxsize=32)
def _dense_parts(
    axis: Axis, coarse: int, align_corners: bool, step: int, dtype: torch.dtype, device: torch.device
) -> list[tuple[slice, np.ndarray, Tensor]]:
    return [
        (span, used, torch.tensor(part.toarray(), dtype=dtype, device=device))
        for span, used, part in _parts(axis, coarse, align_corners, step)
    ]


def _taps(matrix: sparse.csr_array, device: torch.device) -> Tensor:
    """The column and value of each row's entries, as rows×taps×2. A row with fewer ends in zeros."""
    counts = np.diff(matrix.indptr)
    taps = np.zeros((len(counts), counts.max(), 2), np.float32)
    taps[np.arange(counts.max()) < counts[:, None]] = np.c_[matrix.indices, matrix.data]
    return torch.from_numpy(taps).to(device, non_blocking=True)


@functools.lru_cache(maxsize=32)
def _row_taps(
    axis: Axis, coarse: int, align_corners: bool, step: int, device: torch.device
) -> list[tuple[slice, np.ndarray, Tensor]]:
    return [(span, used, _taps(part, device)) for span, used, part in _parts(axis, coarse, align_corners, step)]


@functools.lru_cache(maxsize=32)
def _column_taps(axis: Axis, coarse: int, align_corners: bool, device: torch.device) -> Tensor:
    return _taps(_resampling_matrix(axis, coarse, align_corners), device)


class _Strips:
    """Computes strips as the tiles reach them and drops them after, so memory does not grow with the height.

    `strip(top)` gives the outputs of the windows that start at that row, with their rows in dimension 1.
    """

    def __init__(self, strip: Callable[[int], Tensor], rows: Axis) -> None:
        self._strip, self._rows, self._strips = strip, rows, {0: strip(0)}
        self.shape, self.dtype, self.device = self._strips[0].shape, self._strips[0].dtype, self._strips[0].device

    def read(self, used: np.ndarray) -> Tensor:
        """These coarse rows, which are counted through all the strips."""
        rows, height = self._rows, self.shape[1]
        owners, lines = np.divmod(used, height)
        strips = self._strips = {owner: values for owner, values in self._strips.items() if owner in owners}
        pieces = []
        for owner in np.unique(owners).tolist():
            # Counted from the end, which stays in place when the top is cut off.
            wanted = lines[owners == owner] - height
            if owner not in strips:
                strips[owner] = self._strip(rows.starts[owner])
            elif owners[-1] not in strips and not rows.flipped:
                # Free the rows that the tiles have passed, before the next strip is computed.
                strips[owner] = strips[owner][:, wanted[0] :].clone()
            pieces += [strips[owner][:, run] for run in _runs(wanted + strips[owner].shape[1])]
        return _joined(pieces).contiguous()


def resampled_tiles(
    strip: Callable[[int], Tensor], rows: Axis, columns: Axis, align_corners: bool, size: tuple[int, int]
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield each tile's rows and columns in the image, and its 1×C×h×w values, in reading order.

    `strip(top)` computes the windows that start at that row, side by side, as C×rows×columns.
    """
    strips = _Strips(strip, rows)
    (channels, height, width), like = strips.shape, (strips.dtype, strips.device)
    width //= len(columns.starts)
    spans_across = [
        (span, _runs(used), matrix.T)
        for span, used, matrix in _dense_parts(columns, width, align_corners, size[1], *like)
    ]
    # A head may predict at the image's own pixels.
    is_identity = _is_identity(rows, height, align_corners) and _is_identity(columns, width, align_corners)
    for tile_rows, used, matrix in _dense_parts(rows, height, align_corners, size[0], *like):
        table, down = strips.read(used).flatten(0, 1), matrix.expand(channels, -1, -1)
        for tile_columns, runs, across in spans_across:
            cells = _joined([table[:, run] for run in runs])
            if is_identity:
                tile = cells.unflatten(0, (channels, -1)).contiguous()
            else:
                with torch.autocast(strips.device.type, enabled=False):
                    tile = torch.bmm(down, (cells @ across).unflatten(0, (channels, -1)))
            yield tile_rows, tile_columns, tile[None]


class SparseTile(NamedTuple):
    """A tile that is yet to be resampled: h×w×C cells, and the `_taps` from those to its rows and columns."""

    cells: Tensor
    rows: Tensor
    columns: Tensor


def sparse_tiles(
    strip: Callable[[int], Tensor], rows: Axis, columns: Axis, align_corners: bool, height: int
) -> Iterator[tuple[slice, slice, SparseTile]]:
    """`resampled_tiles` for the kernels. A tile has the image's width, and a strip is 1×rows×columns×C."""
    strips = _Strips(strip, rows)
    across = _column_taps(columns, strips.shape[2] // len(columns.starts), align_corners, strips.device)
    for tile_rows, used, down in _row_taps(rows, strips.shape[1], align_corners, height, strips.device):
        yield tile_rows, slice(0, columns.original), SparseTile(strips.read(used)[0], down, across)


def _runs(places: np.ndarray) -> list[slice]:
    """Ascending places as slices. Joining those is several times faster than indexing, and uploads nothing."""
    return [
        slice(int(run[0]), int(run[-1]) + 1) for run in np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
    ]


def _joined(pieces: list[Tensor]) -> Tensor:
    return torch.cat(pieces, dim=1) if len(pieces) > 1 else pieces[0]
