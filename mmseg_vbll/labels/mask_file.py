"""Decode a mask file, and count its values."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.decoding import decode
from mmseg_vbll.io.listing import Pair
from mmseg_vbll.io.masks import Value, as_value, count_values

# A JPEG with more is no mask of two colours, and counting those of a folder of photos would fill the memory.
_MOST_LOSSY_VALUES = 2**14


@dataclass(frozen=True)
class MaskContent:
    """What a mask holds.

    Attributes:
        path: its file, or words that name it.
        counts: the number of pixels of each value.
        colours: for a palette image, each value's colour.
        palette: for a palette image, its whole table.
        lossy: whether its compression changes values.
        solid: the values that fill an area somewhere, if `with_edges` has looked.
        ramps: the number of each value's pixels that lie between two other values, likewise.
        no_data: the value that a GeoTIFF says marks missing pixels. It is void unless a class has it.
        hidden: the values that it holds where it, or its image, has no data. `counts` leaves those pixels out.
    """

    path: Path | str
    channels: int
    counts: dict[Value, int]
    colours: dict[Value, Value] | None
    palette: bytes = field(default=b"", repr=False)
    lossy: bool = False
    solid: frozenset[Value] = frozenset()
    ramps: dict[Value, int] = field(default_factory=dict)
    no_data: float | None = None
    hidden: frozenset[Value] = frozenset()

    @property
    def is_grey(self) -> bool:
        """Whether it holds bare numbers, with no colours to say what they mean."""
        return not self.colours and all(isinstance(value, int) for value in self.counts)


@dataclass(frozen=True)
class Mask:
    """`codes` is H×W, and `present` its distinct values in order, one for each of `content.counts`.

    `valid` is false where there is no data. `rotated` says that the file has an EXIF rotation of its own.
    """

    content: MaskContent
    codes: np.ndarray
    present: np.ndarray
    valid: np.ndarray | None = None
    rotated: bool = False

    @classmethod
    def of(cls, source: Path | str, codes: np.ndarray) -> "Mask":
        present, counts = count_values(codes)
        found = dict(zip(present.tolist(), counts.tolist(), strict=True))
        return cls(MaskContent(source, 1, found, None), codes, present)

    def count(self, codes: np.ndarray) -> dict[Value, int]:
        """The number of pixels of each value, among some of its `codes`."""
        values, (found, counts) = list(self.content.counts), count_values(codes)
        return {values[i]: n for i, n in zip(np.searchsorted(self.present, found), counts.tolist(), strict=True)}

    def count_border(self) -> dict[Value, int]:
        """The same for the outermost pixels."""
        codes, valid = (
            np.concatenate([a[0], a[-1], a[:, 0], a[:, -1]]) if a is not None else slice(None)
            for a in (self.codes, self.valid)
        )
        return self.count(np.asarray(codes)[valid])

    def within(self, valid: np.ndarray | None) -> "Mask":
        """Forget what it holds outside the `valid` pixels. Their codes become one of the remaining ones."""
        if valid is None:
            return self
        old, valid = self.content, valid if self.valid is None else valid & self.valid
        kept = self.codes[valid]
        counts, hidden = self.count(kept), frozenset(self.count(self.codes[~valid]))
        colours = old.colours and {value: old.colours[value] for value in counts}
        codes = np.where(valid, self.codes, kept[0]) if counts else np.zeros(valid.shape, np.uint8)
        content = replace(old, counts=counts, colours=colours, hidden=hidden)
        return replace(self, content=content, codes=codes, present=count_values(kept)[0], valid=valid)


def lossy_error(path: object) -> DataError:
    return DataError(
        f"{path} has lossy compression, such as JPEG's, which changes labels along every edge. Only masks of two "
        "far-apart values, such as 0 and 255, can be recovered, with the dataset's `soft_edges=True`. Export "
        "others again as PNG; converting them would keep the damage."
    )


def read_mask(path: str | Path) -> Mask:
    """A lossy file is left for `MaskEncoding` to accept or refuse."""
    file = decode(path)
    # A no-data value that could be a label is left to the encoding: tools often give the background that tag.
    codes, valid, packed = file.values, file.with_data(by_value=False), False
    if codes.ndim == 3 and codes.shape[2] != 3:
        raise DataError(f"{path} has {codes.shape[2]} bands. Save one label for each pixel.")
    if codes.dtype.kind == "f":
        # The end of the type's range marks no data, even where the tag was lost.
        if not (in_range := (np.abs(np.atleast_3d(codes)) < np.float32(2**31)).all(2)).all():
            valid = in_range if valid is None else valid & in_range
        codes = codes if valid is None else np.where(valid.T, codes.T, 0).T
        if (codes != codes.round()).any():
            raise DataError(f"{path} holds values that are not whole numbers. Save one label for each pixel.")
    if codes.ndim == 3:
        red, green, blue = np.moveaxis(codes, 2, 0)
        packed = not (np.array_equal(red, green) and np.array_equal(red, blue))
        codes = (red.astype(np.int64) << 16 | green.astype(int)) << 16 | blue.astype(int) if packed else red
    codes = codes.astype(np.uint8 if codes.dtype in (np.uint8, bool) else np.int64, copy=False)
    if file.alpha is not None and not file.alpha.all():
        # In a georeferenced file, alpha is what marks the missing pixels.
        clear = file.alpha == 0 if valid is None else (file.alpha == 0) & valid
        if np.isin(codes[file.alpha != 0], np.unique(codes[clear])).any():
            raise DataError(f"{path} tells labels apart by transparency. Give each a value or colour of its own.")

    present, counts = count_values(codes)
    if file.lossy and len(present) > _MOST_LOSSY_VALUES:
        raise lossy_error(path)
    values: list[Any] = present.tolist()
    if packed:
        values = [as_value((code >> 32, code >> 16 & 0xFFFF, code & 0xFFFF)) for code in values]
    colours = None if file.palette is None else {value: as_value(file.palette[value]) for value in values}
    channels = (3 if file.values.ndim == 3 else 1) + (file.alpha is not None)
    palette = b"" if file.palette is None else file.palette.tobytes()
    found = dict(zip(values, counts.tolist(), strict=True))
    content = MaskContent(Path(path), channels, found, colours, palette, file.lossy, no_data=file.no_data)
    return Mask(content, codes, present, rotated=file.orientation != 1).within(valid)


class MaskFiles:
    """Yields what the pairs' mask files hold, reading each only when it is first asked for.

    A broken file is skipped, and reported when its image's turn comes. `first` keeps the first one decoded.
    """

    def __init__(self, pairs: Iterable[Pair]) -> None:
        self.paths = [mask for pair in pairs for mask in pair.masks if isinstance(mask, Path)]
        self.first: dict[object, Mask] = {}
        self._contents: dict[Path, MaskContent] = {}

    def __iter__(self) -> Iterator[MaskContent]:
        for path in self.paths:
            with suppress(DataError):
                if path not in self._contents:
                    mask = read_mask(path)
                    self._contents[path] = mask.content
                    self.first = self.first or {path: mask}
            if path in self._contents:
                yield self._contents[path]
