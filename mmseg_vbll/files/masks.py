"""Read masks, and map their values to labels."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.files.decoding import decode, upright

#: A number, or a colour. A grey is always its number, so that (7, 7, 7) and 7 are one value.
Value = int | tuple[int, ...] | str
#: In place of a value: every one that is not listed.
REST = "rest"

ORIENTATIONS = ("upright", "stored")
_SHOWN_VALUES = 4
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


@dataclass(frozen=True)
class MaskContent:
    """A mask's pixel count for each value. For a palette image, `colours` has each value's colour."""

    path: Path
    size: tuple[int, ...]
    channels: int
    counts: dict[Value, int]
    colours: dict[Value, Value] | None


@dataclass(frozen=True)
class Mask:
    """`codes` is H×W, and `present` its distinct values in order, one for each of `content.counts`."""

    content: MaskContent
    codes: np.ndarray
    present: np.ndarray


def read_mask(path: str | Path, image_orientation: int = 1) -> Mask:
    """A mask with no EXIF orientation of its own is turned by `image_orientation`."""
    file = decode(path)
    if file.lossy:
        raise DataError(
            f"{path} has lossy compression, such as JPEG's, which changes labels along every edge. "
            "Export the masks again as PNG; converting this file would keep the damage."
        )
    codes = file.values
    if codes.dtype.kind == "f" and not (np.isfinite(codes).all() and (codes == codes.round()).all()):
        raise DataError(f"{path} holds values that are not whole numbers. Save one label for each pixel.")
    if codes.ndim == 3:
        codes = codes.astype(np.int64) @ np.array([2**32, 2**16, 1])
    codes = codes.astype(np.uint8 if codes.dtype in (np.uint8, bool) else np.int64, copy=False)
    if file.alpha is not None and not file.alpha.all():
        clear = file.alpha == 0
        if np.isin(codes[~clear], np.unique(codes[clear])).any():
            raise DataError(f"{path} tells labels apart by transparency. Give each a value or colour of its own.")

    if codes.dtype == np.uint8:
        counts = np.bincount(codes.ravel())
        present, counts = counts.nonzero()[0], counts[counts > 0]
    else:
        present, counts = np.unique(codes, return_counts=True)
    values: list[Any] = present.tolist()
    if file.values.ndim == 3:
        values = [as_value((code >> 32, code >> 16 & 0xFFFF, code & 0xFFFF)) for code in values]
    colours = None if file.palette is None else {value: as_value(file.palette[value]) for value in values}
    codes = upright(codes, image_orientation if file.orientation == 1 else 1)
    channels = (3 if file.values.ndim == 3 else 1) + (file.alpha is not None)
    content = MaskContent(
        Path(path), codes.shape, channels, dict(zip(values, counts.tolist(), strict=True)), colours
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

    `void_is_stated` is false where 255 is void only by mmseg's convention.
    """

    labels: Mapping[Value, int]
    by_colour: bool
    ignore_index: int
    void_is_stated: bool = False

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

    def labels_of(self, mask: MaskContent) -> list[int]:
        """The label of each of the mask's values. Raises DataError if one has none."""
        shown = mask.colours if self.by_colour and mask.colours else {value: value for value in mask.counts}
        stray = [(count, shown[value]) for value, count in mask.counts.items() if shown[value] not in self.labels]
        if stray and REST not in self.labels:
            raise DataError(self._explain(mask.path, sorted(stray, key=lambda entry: -entry[0])))
        return [self.labels[shown[value] if shown[value] in self.labels else REST] for value in mask.counts]

    def _explain(self, path: Path, stray: list[tuple[int, Value]]) -> str:
        listed = ", ".join(
            f"{'value' if isinstance(value, int) else 'colour'} {spelled(value)} ({count:,} pixels)"
            for count, value in stray[:_SHOWN_VALUES]
        )
        more = f" and {len(stray) - _SHOWN_VALUES} more" if len(stray) > _SHOWN_VALUES else ""
        fix = "Correct the mask, or list each in the dataset's `mask_values` or `void_values`."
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
