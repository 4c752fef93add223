"""All that it takes to read a dataset's masks. A run stores it, so that `decide` can do without the model."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mmseg_vbll.errors import ConfigError
from mmseg_vbll.io.annotations.drawing import ShapeAnnotation
from mmseg_vbll.io.annotations.names import is_background
from mmseg_vbll.io.masks import REST, as_value
from mmseg_vbll.labels.encoding import MaskEncoding
from mmseg_vbll.labels.reader import read_mask_of

#: The id that Cityscapes' download gives each of its 19 classes.
CITYSCAPES_IDS = [7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33]
_STORED = ("orientation", "endings", "cityscapes", "export_names", "void_names", "anomalies")


def background_in(meta: Mapping[str, Any]) -> int | None:
    """The background's index, as settled in a dataset's `metainfo` or a run, or else the class of that name."""
    named = (index for index, name in enumerate(meta["classes"]) if is_background(str(name)))
    return meta.get("background", next(named, None))


@dataclass(frozen=True)
class MaskSpec:
    """How masks are found and read.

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
        settings = {name: stored["format"][name] for name in _STORED}
        return dataclasses.replace(spec, **settings, folders=stored["naming"]["folders"], doubts=stored["changes"])

    def as_stored(self) -> dict[str, Any]:
        """The entry `masks` of run.json."""
        encoding = dataclasses.asdict(self.encoding) | dict(labels=list(self.encoding.labels.items()), palette=[])
        settings = dict(encoding=encoding) | {name: getattr(self, name) for name in _STORED}
        return dict(format=settings, naming=dict(folders=self.folders), changes=self.doubts)

    def with_encoding(self, **changes: Any) -> "MaskSpec":
        return dataclasses.replace(self, encoding=dataclasses.replace(self.encoding, **changes))

    def for_file(self, source: str | Path | ShapeAnnotation) -> "MaskSpec":
        return self.by_file.get(os.path.abspath(source), self) if self.by_file else self

    def read(
        self,
        image: object,
        source: str | Path | ShapeAnnotation,
        size: Sequence[int],
        turn: int,
        valid: np.ndarray | None,
    ) -> np.ndarray:
        """H×W labels. The arguments are `read_mask_of`'s."""
        own = self.for_file(source)
        return own.encoding.apply(read_mask_of(image, source, size, turn, own.orientation, valid))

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

    def fingerprint(self) -> str:
        """Stored runs were hashed with this text, so its form must not change."""
        own = self.encoding
        return (
            f"LoadMask(encoding=MaskEncoding(labels={own.labels}, by_colour={own.by_colour}, ignore_index="
            f"{own.ignore_index}, void_is_stated={own.void_is_stated}), orientation={self.orientation!r})"
        )
