"""Read masks, and map their values to labels."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.files.decoded import upright
from mmseg_vbll.files.decoding import decode

#: A number, or a colour. A grey is always its number, so that (7, 7, 7) and 7 are one value.
Value = int | tuple[int, ...] | str
#: In place of a value: every one that is not listed.
REST = "rest"

ORIENTATIONS = ("upright", "stored")
#: Values this far apart survive blurring and JPEG.
FAR = 64
_SHOWN_VALUES = 4
# A JPEG with more is no mask of two colours, and counting those of a folder of photos would fill the memory.
_MOST_LOSSY_VALUES = 2**14
_ORIENTATION_ADVICE = (
    "The photo has an EXIF rotation. Say whether masks lie 'upright' or as 'stored', with the dataset's "
    "`mask_orientation` or init's --mask-orientation."
)


def as_value(given: Any) -> Value:
    if np.ndim(given) == 0:
        return given if given == REST else int(given)
    colour = tuple(map(int, given))
    return colour[0] if len(set(colour)) == 1 else colour


def spelled(value: Value) -> str:
    """Format a value as `7` or `128,64,0`."""
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


def colour_of(value: Any) -> list[int]:
    return list(value) if isinstance(value, tuple) else [value] * 3


def distances(values: Iterable[Value], others: Iterable[Value]) -> np.ndarray:
    """N×M root mean square differences of the channels. For numbers, that is their difference."""
    own, other = (np.array(list(map(colour_of, some)), float).reshape(-1, 3) for some in (values, others))
    return cdist(own, other) / 3**0.5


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
        no_data: the value that a GeoTIFF says marks missing pixels.
    """

    path: Path | str
    size: tuple[int, ...]
    channels: int
    counts: dict[Value, int]
    colours: dict[Value, Value] | None
    palette: bytes = field(default=b"", repr=False)
    lossy: bool = False
    solid: frozenset[Value] = frozenset()
    ramps: dict[Value, int] = field(default_factory=dict)
    no_data: float | None = None


@dataclass(frozen=True)
class Mask:
    """`codes` is H×W, and `present` its distinct values in order, one for each of `content.counts`."""

    content: MaskContent
    codes: np.ndarray
    present: np.ndarray


def count_values(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values in order, and their counts. Masks have long runs, so only their starts are sorted."""
    flat = codes.ravel()
    starts = np.flatnonzero(np.concatenate([flat[:1] == flat[:1], flat[1:] != flat[:-1]]))
    present, places = np.unique(flat[starts], return_inverse=True)
    return present, np.bincount(places, np.diff(starts, append=flat.size)).astype(np.int64)


def _lossy_error(path: object) -> DataError:
    return DataError(
        f"{path} has lossy compression, such as JPEG's, which changes labels along every edge. Only masks of two "
        "far-apart values, such as 0 and 255, can be recovered, with the dataset's `soft_edges=True`. Export "
        "others again as PNG; converting them would keep the damage."
    )


def read_mask(path: str | Path, image_orientation: int = 1, lossy: bool = False) -> Mask:
    """A mask with no EXIF orientation of its own is turned by `image_orientation`. `lossy` allows JPEG."""
    file = decode(path)
    if file.lossy and not lossy:
        raise _lossy_error(path)
    codes = file.values
    if codes.ndim == 3 and codes.shape[2] != 3:
        raise DataError(f"{path} has {codes.shape[2]} bands. Save one label for each pixel.")
    if codes.dtype.kind == "f" and not (np.isfinite(codes).all() and (codes == codes.round()).all()):
        raise DataError(f"{path} holds values that are not whole numbers. Save one label for each pixel.")
    if codes.ndim == 3:
        red, green, blue = np.moveaxis(codes, 2, 0)
        is_grey = np.array_equal(red, green) and np.array_equal(red, blue)
        codes = red if is_grey else (red.astype(np.int64) << 16 | green.astype(int)) << 16 | blue.astype(int)
    packed = file.values.ndim == 3 and not is_grey
    codes = codes.astype(np.uint8 if codes.dtype in (np.uint8, bool) else np.int64, copy=False)
    if file.alpha is not None and not file.alpha.all():
        clear = file.alpha == 0
        if np.isin(codes[~clear], np.unique(codes[clear])).any():
            raise DataError(f"{path} tells labels apart by transparency. Give each a value or colour of its own.")

    present, counts = count_values(codes)
    if file.lossy and len(present) > _MOST_LOSSY_VALUES:
        raise _lossy_error(path)
    values: list[Any] = present.tolist()
    if packed:
        values = [as_value((code >> 32, code >> 16 & 0xFFFF, code & 0xFFFF)) for code in values]
    colours = None if file.palette is None else {value: as_value(file.palette[value]) for value in values}
    codes = upright(codes, image_orientation if file.orientation == 1 else 1)
    channels = (3 if file.values.ndim == 3 else 1) + (file.alpha is not None)
    palette = b"" if file.palette is None else file.palette.tobytes()
    found = dict(zip(values, counts.tolist(), strict=True))
    content = MaskContent(
        Path(path), codes.shape, channels, found, colours, palette, file.lossy, no_data=file.no_data
    )
    return Mask(content, codes, present)


def check_same_size(mask: MaskContent, image: object, size: Sequence[int], rotated: bool) -> None:
    if mask.size != tuple(size):
        turned = rotated and mask.size == tuple(size)[::-1]
        fix = _ORIENTATION_ADVICE if turned else "Give them one size."
        raise DataError(f"{mask.path} is {mask.size[1]}×{mask.size[0]}, but {image} is {size[1]}×{size[0]}. {fix}")


@dataclass(frozen=True)
class MaskEncoding:
    """The label of each value in the files. With `by_colour`, a palette image is read by its colours.

    `void_is_stated` is false where 255 is void only by mmseg's convention. `soft_edges` accepts the values that
    smoothing or JPEG leaves between the listed ones. With the classes' `palette`, `predict`'s labels are read too.
    `indices` has the labels of further values, for masks of one channel and no palette.
    """

    labels: Mapping[Value, int]
    by_colour: bool
    ignore_index: int
    void_is_stated: bool = False
    soft_edges: bool = False
    palette: Sequence[Sequence[int]] = ()
    indices: Mapping[Value, int] = field(default_factory=dict, repr=False)

    @classmethod
    def of(
        cls, values: Sequence[Any], void: Iterable[Any], unknown: Iterable[int], ignore_index: int
    ) -> "MaskEncoding":
        """`values` has one for each class. `unknown` values stay as they are."""
        meanings = [*zip(values, range(len(values)), strict=True), *((value, ignore_index) for value in void)]
        labels: dict[Value, int] = {}
        for given, label in [*meanings, *((value, value) for value in unknown)]:
            if labels.setdefault(as_value(given), label) != label:
                raise ConfigError(f"The mask value {given} has two meanings. List it once, as a class or as void.")
        return cls(labels, any(np.ndim(value) for value in values), ignore_index)

    @property
    def has_two_levels(self) -> bool:
        """Whether there are just two values, far enough apart for a threshold."""
        two = len(self.labels) == 2 and REST not in self.labels
        return two and distances(self.labels, self.labels).max() >= FAR

    def is_prediction(self, mask: MaskContent) -> bool:
        """Whether the mask has the palette of `predict`'s labels, whose indices are the classes."""
        ours = bytes(value for colour in self.palette for value in colour)
        # Only the last entry, for void, may follow. A longer palette is that of masks with more classes.
        padded = mask.palette[:-3].rstrip(b"\0") == ours.rstrip(b"\0")
        return padded and any(len(set(colour)) > 1 for colour in self.palette)

    def labels_of(self, mask: MaskContent) -> list[int]:
        """The label of each of the mask's values. Raises DataError if one has none."""
        if mask.lossy and not (self.soft_edges and self.has_two_levels):
            raise _lossy_error(mask.path)
        colours = mask.colours or {value: value for value in mask.counts}
        shown = colours if self.by_colour else {value: value for value in mask.counts}
        known = {**self.indices, **self.labels} if mask.channels == 1 and not mask.colours else self.labels
        labels = {value: known.get(shown[value]) for value in mask.counts}
        if self.is_prediction(mask):
            labels |= {index: index for index in range(len(self.palette)) if index in labels}
        elif None in labels.values() and (drawn := self._as_drawn(list(colours.values()))):
            return drawn
        stray = [value for value, label in labels.items() if label is None]
        if stray and REST in self.labels:
            labels |= dict.fromkeys(stray, self.labels[REST])
        elif stray and self.soft_edges:
            labels |= self._edge_labels({value: shown[value] for value in stray}, mask.solid)
        if unread := [(mask.counts[value], shown[value]) for value, label in labels.items() if label is None]:
            raise DataError(self._explain(mask.path, sorted(unread, key=lambda entry: -entry[0])))
        return [label for label in labels.values() if label is not None]

    def _as_drawn(self, colours: list[Value]) -> list[int] | None:
        """The classes with these colours, for `predict`'s labels once an editor has saved them in its own way."""
        drawn = {as_value(colour): label for label, colour in enumerate(self.palette)}
        distinct = len(drawn) == len(self.palette) and len({*colours}) == len(colours)
        if not (distinct and drawn.keys() >= {*colours} and any(isinstance(colour, tuple) for colour in colours)):
            return None
        agrees = not self.by_colour or all(self.labels.get(own, drawn[own]) == drawn[own] for own in colours)
        return [drawn[colour] for colour in colours] if agrees else None

    def _edge_labels(self, shown: Mapping[Value, Value], solid: Collection[Value]) -> dict[Value, int]:
        """The nearer of two values. Among more, a blend of two may look like a third, so it is void."""
        if not self.has_two_levels:
            return {value: self.ignore_index for value in shown if value not in solid}
        listed, noise = list(self.labels.values()), distances(self.labels, self.labels).max() / 4
        rows = zip(shown, distances(shown.values(), self.labels), strict=True)
        return {value: listed[row.argmin()] for value, row in rows if value not in solid or row.min() <= noise}

    def _explain(self, path: object, stray: list[tuple[int, Value]]) -> str:
        listed = ", ".join(
            f"{'value' if isinstance(value, int) else 'colour'} {spelled(value)} ({count:,} pixels)"
            for count, value in stray[:_SHOWN_VALUES]
        )
        more = f" and {len(stray) - _SHOWN_VALUES} more" if len(stray) > _SHOWN_VALUES else ""
        fix = "Correct the mask, or list each in the dataset's `mask_values` or `void_values`."
        fix += " For `predict`, name objects of no class with --unknown."
        if set(self.labels) - {255} == set(range(19)) and all(value in range(34) for _, value in stray):
            fix = "These look like raw Cityscapes ids: read them with CityscapesLabelIdsDataset."
        elif not self.by_colour and any(isinstance(value, tuple) for _, value in stray):
            fix = "For colour masks, use FolderSegDataset with a colour for each class in `mask_values`."
        return f"{path} holds {listed}{more}, which no class has. {fix}"

    def apply(self, mask: Mask) -> np.ndarray:
        """H×W labels."""
        dtype = np.uint8 if max(self.labels.values()) < 256 else np.uint16
        labels = np.array(self.labels_of(mask.content), dtype)
        if mask.codes.dtype != np.uint8:
            return labels[np.searchsorted(mask.present, mask.codes)]
        table = np.zeros(256, dtype)
        table[mask.present] = labels
        return table[mask.codes]
