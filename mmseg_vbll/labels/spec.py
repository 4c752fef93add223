"""What a dataset's masks mean: `MaskEncoding` maps their values to labels, and `MaskSpec` reads them with it."""

import dataclasses
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.io.annotations.class_names import is_background
from mmseg_vbll.io.annotations.shapes import ShapeAnnotation
from mmseg_vbll.io.geotiff import check_same_grid
from mmseg_vbll.io.mask_values import REST, Value, as_value, format_value
from mmseg_vbll.labels.checks import check_palette_order
from mmseg_vbll.labels.mask_file import ImageInfo, Mask, MaskContent, lossy_error, read_aligned
from mmseg_vbll.labels.soft_edges import FAR, distances, with_edges

#: What marks "no label" beside small class numbers.
USUAL_VOID = (255, 65535, -1)
#: The id that Cityscapes' download gives each of its 19 classes.
CITYSCAPES_IDS = [7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33]
_STORED_FIELDS = ("orientation", "endings", "cityscapes", "export_names", "void_names", "anomalies")
_SHOWN_VALUES = 4


def background_in(meta: Mapping[str, Any]) -> int | None:
    """The background's index, as settled in a dataset's `metainfo` or a run, or else the class of that name."""
    named = (index for index, name in enumerate(meta["classes"]) if is_background(str(name)))
    return meta.get("background", next(named, None))


@dataclass(frozen=True)
class MaskEncoding:
    """Maps the values in masks to labels.

    Attributes:
        labels: the label of each value.
        by_colour: whether a palette image is read by its colours, and not by its indices.
        ignore_index: the label of void.
        void_is_stated: false where 255 is void only by mmseg's convention.
        soft_edges: whether to accept the values that smoothing or JPEG leaves between the listed ones.
        palette: the classes' colours. With them, the labels that `predict` writes are read too.
        indices: the labels of further values, for masks of one channel and no palette.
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
        """`values` has one for each class, or None. `unknown` values stay as they are."""
        meanings = [(value, label) for label, value in enumerate(values) if value is not None]
        meanings += [(value, ignore_index) for value in void]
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
        class_palette = bytes(value for colour in self.palette for value in colour)
        # Only the last entry, for void, may follow. A longer palette is that of masks with more classes.
        padded = mask.palette[:-3].rstrip(b"\0") == class_palette.rstrip(b"\0")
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
        elif None in labels.values() and (by_palette := self._by_class_colours(list(colours.values()))):
            return by_palette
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
        result = [label for label in labels.values() if label is not None]
        if not self.by_colour:
            check_palette_order(mask, result, self.palette)
        return result

    def _are_indices(self, mask: MaskContent) -> bool:
        """Whether a mask of 0 and 1, among masks such as of 0 and 255, means the same as class indices do."""
        exact = mask.is_grey and not mask.lossy and mask.counts.keys() <= {0, 1}
        return exact and self.has_two_levels and self.labels.get(0) == 0 and 1 in self.labels.values()

    def _by_class_colours(self, colours: list[Value]) -> list[int] | None:
        """The classes with these colours, for `predict`'s labels once an editor has saved them in its own way."""
        label_of = {as_value(colour): label for label, colour in enumerate(self.palette)}
        distinct = len(label_of) == len(self.palette) and len({*colours}) == len(colours)
        has_colour = any(isinstance(colour, tuple) for colour in colours)
        if not (distinct and has_colour and label_of.keys() >= {*colours}):
            return None
        labels = [label_of[colour] for colour in colours]
        listed = [self.labels.get(colour, label_of[colour]) for colour in colours]
        return None if self.by_colour and listed != labels else labels

    def _edge_labels(
        self, mask: MaskContent, stray: Mapping[Value, Value], taken: Collection[int | None]
    ) -> dict[Value, int]:
        """The labels of the `stray` values that are soft edges. `taken` are those of the mask's listed values.

        With two listed values, each gets the nearer. With more, a blend may look like a third, so it is void.
        """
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
            f"{'value' if isinstance(value, int) else 'colour'} {format_value(value)} ({count:,} pixels)"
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


@dataclass(frozen=True)
class MaskSpec:
    """How masks are found and read. A run stores it, so that `decide` can do without the model.

    Attributes:
        classes: the names of the labels.
        encoding: the label of each value, and the classes' colours.
        background: the background's index, if there is one.
        orientation: FolderSegDataset's `mask_orientation`.
        endings: what the names of images and of masks end in.
        folders: for the name of an image folder, that of its sibling mask folder.
        cityscapes: whether the dataset is Cityscapes, whose download holds raw ids.
        export_names: each class's name in an export or in drafts, if the dataset has those.
        void_names: the export's classes that are void.
        anomalies: whether the labels are 0 for known and 1 for unknown, and say nothing of classes.
        doubts: why masks must not be read by their values.
        assumed: whether `encoding` has class indices only for want of anything better.
        by_file: for the files that are read in another way, such as drafts, their own spec.
    """

    classes: list[str]
    encoding: MaskEncoding
    background: int | None = None
    orientation: str | None = None
    endings: Sequence[str] = ("", "")
    folders: Mapping[str, str] = field(default_factory=dict)
    cityscapes: bool = False
    export_names: Sequence[str] = ()
    void_names: Sequence[str] = ()
    anomalies: bool = False
    doubts: Sequence[str] = ()
    assumed: bool = False
    by_file: Mapping[str, "MaskSpec"] = field(default_factory=dict)

    @classmethod
    def of_indices(cls, meta: Mapping[str, Any]) -> "MaskSpec":
        """For masks of class indices. `meta` has `classes`, and may have `palette` and `background`."""
        classes = list(map(str, meta["classes"]))
        void = 255 if len(classes) <= 255 else 65535
        spec = cls(classes, MaskEncoding.of(range(len(classes)), [void], (), void), background_in(meta))
        return spec.with_encoding(palette=meta.get("palette") or ())

    @classmethod
    def of_run(cls, run: Mapping[str, Any]) -> "MaskSpec":
        """From the content of run.json."""
        spec = cls.of_indices(run)
        if "masks" not in run:
            return dataclasses.replace(spec, assumed=True)
        if not (stored := run["masks"]):
            return dataclasses.replace(spec, doubts=["The run's config does not say what mask values mean."])
        encoding = stored["format"]["encoding"]
        labels = {as_value(value): label for value, label in encoding["labels"]}
        spec = spec.with_encoding(**encoding | dict(labels=labels, palette=run["palette"]))
        settings = {name: stored["format"][name] for name in _STORED_FIELDS}
        return dataclasses.replace(spec, **settings, folders=stored["naming"]["folders"], doubts=stored["changes"])

    def as_stored(self) -> dict[str, Any]:
        """The entry `masks` of run.json."""
        encoding = dataclasses.asdict(self.encoding) | dict(labels=list(self.encoding.labels.items()), palette=[])
        settings = dict(encoding=encoding) | {name: getattr(self, name) for name in _STORED_FIELDS}
        return dict(format=settings, naming=dict(folders=self.folders), changes=self.doubts)

    def with_encoding(self, **changes: Any) -> "MaskSpec":
        return dataclasses.replace(self, encoding=dataclasses.replace(self.encoding, **changes))

    def for_file(self, source: str | Path | ShapeAnnotation) -> "MaskSpec":
        return self.by_file.get(os.path.abspath(source), self) if self.by_file else self

    def read_labels(self, image: ImageInfo, source: str | Path | ShapeAnnotation) -> np.ndarray:
        """H×W labels of the upright image, void where it has no data. For pairs that have been checked."""
        spec = self.for_file(source)
        return spec.encoding.apply(read_aligned(image, source, spec.orientation))

    def read_checked(self, image: ImageInfo, source: Path | ShapeAnnotation, decoded: Mask | None = None) -> Mask:
        """The image's mask, with its grid checked and any soft edges measured. `decoded` spares reading it."""
        spec = self.for_file(source)
        mask = read_aligned(image, decoded or source, spec.orientation)
        if image.georeferenced and isinstance(source, Path):
            check_same_grid(Path(image.path), source)
        return dataclasses.replace(mask, content=with_edges(mask)) if spec.encoding.soft_edges else mask

    def class_values(self, classes: int) -> list[Any]:
        """Each class's value in the masks: all numbers, or all RGB colours."""
        labels = self.encoding.labels
        unlisted = next(value for value in (*range(255, -1, -1), 2**16 - 1) if value not in labels)
        first = {label: unlisted if value == REST else value for value, label in reversed(list(labels.items()))}
        values: list[Any] = [first.get(index, -1) for index in range(classes)]
        if self.cityscapes:
            return [CITYSCAPES_IDS[train_id] for train_id in values]
        if self.encoding.by_colour:
            values = [np.broadcast_to(value, 3).tolist() for value in values]
        if np.min(values) < 0 or np.max(values) >= 2 ** (8 if self.encoding.by_colour else 16):
            raise ConfigError("A class has no mask value that a PNG can hold. Leave out --mask-values.")
        return values
