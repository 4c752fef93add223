"""Map the values of a mask to labels."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.io.masks import REST, Value, as_value, spelled
from mmseg_vbll.labels.mask_file import Mask, MaskContent, lossy_error
from mmseg_vbll.labels.palettes import check_palette_order
from mmseg_vbll.labels.soft_edges import FAR, distances

#: What marks "no label" beside small class numbers.
USUAL_VOID = (255, 65535, -1)
_SHOWN_VALUES = 4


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
            raise lossy_error(mask.path)
        colours = mask.colours or {value: value for value in mask.counts}
        shown = colours if self.by_colour else {value: value for value in mask.counts}
        known = {**self.indices, **self.labels} if mask.channels == 1 and not mask.colours else self.labels
        labels = {value: known.get(shown[value]) for value in mask.counts}
        if self.is_prediction(mask):
            labels |= {index: index for index in range(len(self.palette)) if index in labels}
        elif None in labels.values() and (drawn := self._as_drawn(list(colours.values()))):
            return drawn
        labels |= {value: self.ignore_index for value in labels if value == mask.no_data and labels[value] is None}
        stray = [value for value, label in labels.items() if label is None]
        if stray and REST in self.labels:
            labels |= dict.fromkeys(stray, self.labels[REST])
        elif stray == [1] and self._are_indices(mask):
            labels[1] = 1
        elif stray and self.soft_edges:
            labels |= self._edge_labels(mask, {value: shown[value] for value in stray}, {*labels.values()})
        if unread := [(mask.counts[value], shown[value]) for value, label in labels.items() if label is None]:
            raise DataError(self._explain(mask.path, sorted(unread, key=lambda entry: -entry[0])))
        found = [label for label in labels.values() if label is not None]
        if not self.by_colour:
            check_palette_order(mask, found, self.palette)
        return found

    def _are_indices(self, mask: MaskContent) -> bool:
        """Whether a mask of 0 and 1, among masks such as of 0 and 255, means the same as class indices do."""
        exact = mask.is_grey and not mask.lossy and mask.counts.keys() <= {0, 1}
        return exact and self.has_two_levels and self.labels.get(0) == 0 and 1 in self.labels.values()

    def _as_drawn(self, colours: list[Value]) -> list[int] | None:
        """The classes with these colours, for `predict`'s labels once an editor has saved them in its own way."""
        drawn = {as_value(colour): label for label, colour in enumerate(self.palette)}
        distinct = len(drawn) == len(self.palette) and len({*colours}) == len(colours)
        if not (distinct and drawn.keys() >= {*colours} and any(isinstance(colour, tuple) for colour in colours)):
            return None
        agrees = not self.by_colour or all(self.labels.get(own, drawn[own]) == drawn[own] for own in colours)
        return [drawn[colour] for colour in colours] if agrees else None

    def _edge_labels(
        self, mask: MaskContent, stray: Mapping[Value, Value], taken: Collection[int | None]
    ) -> dict[Value, int]:
        """The nearer of two values. Among more, a blend of two may look like a third, so it is void."""
        if not self.has_two_levels:
            return {value: self.ignore_index for value in stray if value not in mask.solid}
        listed, noise = list(self.labels.values()), distances(self.labels, self.labels).max() / 4
        rows = dict(zip(stray, distances(stray.values(), self.labels), strict=True))
        nearest = {value: listed[row.argmin()] for value, row in rows.items()}
        levels, count = len({*taken, *nearest.values()} - {None}), len(mask.counts)
        # Noise comes with an edge between the two, and in many values. An area of 38 on 0 was drawn.
        noisy = levels == count or (levels == 2 and (mask.lossy or count > 3))
        return {v: nearest[v] for v, row in rows.items() if v not in mask.solid or (noisy and row.min() <= noise)}

    def _explain(self, path: object, stray: list[tuple[int, Value]]) -> str:
        listed = ", ".join(
            f"{'value' if isinstance(value, int) else 'colour'} {spelled(value)} ({count:,} pixels)"
            for count, value in stray[:_SHOWN_VALUES]
        )
        more = f" and {len(stray) - _SHOWN_VALUES} more" if len(stray) > _SHOWN_VALUES else ""
        fix = "Correct the mask, or list each in the dataset's `mask_values` or `void_values`."
        fix += " For `predict`, name objects of no class with --unknown."
        if set(self.labels) - {*USUAL_VOID} == set(range(19)) and all(value in range(34) for _, value in stray):
            fix = "These look like raw Cityscapes ids: read them with CityscapesLabelIdsDataset."
        elif not self.by_colour and any(isinstance(value, tuple) for _, value in stray):
            fix = "For colour masks, use FolderSegDataset with a colour for each class in `mask_values`."
        elif self.has_two_levels and stray[0][1] == 1:
            fix = "If it is a draft saved as class indices, keep it in its folder, with drafts.json. " + fix
        return f"{path} holds {listed}{more}, which no class has. {fix}"

    def apply(self, mask: Mask) -> np.ndarray:
        """H×W labels. Whatever a mask says of a pixel with no data, that is void."""
        dtype = np.uint8 if max(self.ignore_index, *self.labels.values()) < 256 else np.uint16
        labels = np.array(self.labels_of(mask.content), dtype)
        if mask.codes.dtype != np.uint8:
            labels = labels[np.searchsorted(mask.present, mask.codes)]
        else:
            table = np.zeros(256, dtype)
            table[mask.present.astype(int)] = labels
            labels = table[mask.codes]
        return labels if mask.valid is None else np.where(mask.valid, labels, dtype(self.ignore_index))
