"""Decode a mask, count its values, and align it with its image."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.annotations.shapes import ShapeAnnotation
from mmseg_vbll.io.decoded_image import DecodedImage, upright
from mmseg_vbll.io.decoding import decode
from mmseg_vbll.io.listing import Pair
from mmseg_vbll.io.mask_values import Value, as_value, count_values

#: The choices of `mask_orientation`.
ORIENTATIONS = ("upright", "stored")
_ORIENTATION_ADVICE = (
    "Say whether masks lie 'upright', as a viewer shows the photo, or like its pixels as 'stored', with "
    "FolderSegDataset's `mask_orientation` or init's --mask-orientation."
)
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
    """A mask's pixels, before they are mapped to labels.

    Attributes:
        content: its summary.
        codes: H×W integers. Each is a value, or a colour packed into one number.
        present: the distinct codes in order, one for each key of `content.counts`.
        valid: H×W, false where there is no data.
        rotated: whether the file has an EXIF rotation itself.
    """

    content: MaskContent
    codes: np.ndarray
    present: np.ndarray
    valid: np.ndarray | None = None
    rotated: bool = False

    @classmethod
    def of(cls, source: Path | str, codes: np.ndarray) -> "Mask":
        present, counts = count_values(codes)
        content = MaskContent(source, 1, dict(zip(present.tolist(), counts.tolist(), strict=True)), None)
        return cls(content, codes, present)

    def count(self, codes: np.ndarray) -> dict[Value, int]:
        """The number of pixels of each value, among some of its `codes`."""
        values = list(self.content.counts)
        present, counts = count_values(codes)
        return {values[i]: n for i, n in zip(np.searchsorted(self.present, present), counts.tolist(), strict=True)}

    def count_border(self) -> dict[Value, int]:
        """The same for the outermost pixels that hold data."""
        codes = _border(self.codes)
        return self.count(codes if self.valid is None else codes[_border(self.valid)])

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


def _border(array: np.ndarray) -> np.ndarray:
    return np.concatenate([array[0], array[-1], array[:, 0], array[:, -1]])


def lossy_error(path: object) -> DataError:
    return DataError(
        f"{path} has lossy compression, such as JPEG's, which changes labels along every edge. Only masks of two "
        "far-apart values, such as 0 and 255, can be recovered, with the dataset's `soft_edges=True`. Export "
        "others again as PNG; converting them would keep the damage."
    )


def read_mask(path: str | Path) -> Mask:
    """Decode a mask file. A lossy one is left for `MaskEncoding` to accept or refuse."""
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
    pixels = dict(zip(values, counts.tolist(), strict=True))
    content = MaskContent(Path(path), channels, pixels, colours, palette, file.lossy, no_data=file.no_data)
    return Mask(content, codes, present, rotated=file.orientation != 1).within(valid)


@dataclass(frozen=True)
class ImageInfo:
    """What must be known of an image to read its mask.

    Attributes:
        path: its file.
        size: the upright image's height and width.
        exif_orientation: the orientation in which it is stored. 1 is upright.
        valid: H×W, false where it has no data.
        georeferenced: whether a georeferenced mask must lie on its grid.
    """

    path: str | Path
    size: Sequence[int]
    exif_orientation: int = 1
    valid: np.ndarray | None = None
    georeferenced: bool = False

    @classmethod
    def of(cls, path: str | Path, image: DecodedImage, valid: np.ndarray | None) -> "ImageInfo":
        return cls(path, image.values.shape[:2], image.orientation, valid, image.georeferenced)


def read_aligned(
    image: ImageInfo,
    source: str | Path | ShapeAnnotation | Mask,
    mask_orientation: str | None,
    numbered: bool = False,
) -> Mask:
    """Read or draw a mask as the upright image lies. Refuses one that does not fit, or may lie either way.

    If `numbered`, shapes are drawn with a number each.
    """
    size, exif_orientation = (image.size[0], image.size[1]), image.exif_orientation
    as_stored, swaps_axes = mask_orientation == "stored", exif_orientation > 4
    if isinstance(source, ShapeAnnotation):
        mask = Mask.of(str(source), source.draw(size[::-1] if as_stored and swaps_axes else size, numbered))
    else:
        mask = source if isinstance(source, Mask) else read_mask(source)
    path = mask.content.path
    if exif_orientation != 1 and not mask.rotated:
        rotated = upright(mask.codes, exif_orientation)
        if as_stored:
            valid = None if mask.valid is None else upright(mask.valid, exif_orientation)
            mask = replace(mask, codes=rotated, valid=valid)
        elif mask_orientation is None and rotated.shape == size and not np.array_equal(rotated, mask.codes):
            raise DataError(
                f"{image.path} has an EXIF rotation, which {path} may or may not follow. {_ORIENTATION_ADVICE}"
            )
    if (shape := mask.codes.shape) != size:
        fix = _ORIENTATION_ADVICE if swaps_axes and shape == size[::-1] else "Give them one size."
        raise DataError(f"{path} is {shape[1]}×{shape[0]}, but {image.path} is {size[1]}×{size[0]}. {fix}")
    return mask.within(image.valid)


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
