"""Join tiles into bands of rows, and those into a whole image, or into blocks of a chosen height."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

#: Some of an image's rows, and a C×rows×W tensor for each field of a sample.
Band = tuple[slice, dict[str, Tensor]]
#: The same for some rows and columns.
Tile = tuple[slice, slice, dict[str, Tensor]]


def join_tiles(tiles: Iterable[Tile], width: int) -> Iterator[Band]:
    """Takes tiles in reading order."""
    row = []
    for rows, columns, fields in tiles:
        row.append(fields)
        if columns.stop == width:
            yield rows, {name: torch.cat([tile[name] for tile in row], dim=2) for name in fields}
            row = []


def join_bands(bands: Iterable[Band], height: int, block_rows: int | None = None) -> Iterator[Band]:
    """Takes bands from top to bottom. Yields blocks of `block_rows` rows, by default one of all `height`."""
    step = block_rows or height
    block: dict[str, Tensor] = {}
    for rows, fields in bands:
        for top in range(rows.start - rows.start % step, rows.stop, step):
            bottom = min(top + step, height)
            start, stop = max(rows.start, top), min(rows.stop, bottom)
            for name, planes in fields.items():
                if name not in block:
                    block[name] = planes.new_empty(len(planes), bottom - top, planes.shape[2])
                block[name][:, start - top : stop - top] = planes[:, start - rows.start : stop - rows.start]
            if stop == bottom:
                yield slice(top, bottom), block
                block = {}
