"""Take the splits and the classes from a labelling tool's export."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmseg_vbll.apis.initialisation.classes import choose_palette, class_file_of, parse_classes
from mmseg_vbll.apis.initialisation.layout import Layout, find_layout
from mmseg_vbll.errors import DataError
from mmseg_vbll.io.annotations import TITLES, find_export
from mmseg_vbll.io.annotations.class_files import parse_value
from mmseg_vbll.io.annotations.draft_list import DraftList
from mmseg_vbll.io.annotations.export import AnnotationSet
from mmseg_vbll.io.annotations.names import is_background, match_names
from mmseg_vbll.io.listing import Pairing, list_images
from mmseg_vbll.io.masks import as_value, spelled
from mmseg_vbll.labels import MaskSpec
from mmseg_vbll.labels.drafts import export_spec
from mmseg_vbll.labels.problems import format_list, refuse


@dataclass(frozen=True)
class ExportLayout:
    """Like `Layout`. `splits` has the export's split that serves as each of ours."""

    root: Path
    export: AnnotationSet
    splits: dict[str, str]

    @classmethod
    def of(cls, path: Path, export: AnnotationSet) -> "ExportLayout":
        refuse(export.problems)
        # Contests publish test images without their labels.
        own = [s for s in ("train", "val", "test") if any(pair.masks for pair in export.splits.get(s, ()))]
        if not own:
            raise DataError(
                f"{path} is {TITLES[export.format]}, but has no image with labels. Export the images too, or "
                "name their folder with --images."
            )
        return cls(path, export, {"train": own[0]} | {split: split for split in own[1:]})

    def pairing(self, split: str) -> Pairing:
        return self.export.pairing(self.splits[split])

    def settings(self) -> dict[str, Any]:
        own = dict(type="ExportDataset", data_root=str(self.root.resolve()), format=self.export.format)
        return own | (dict(images=str(self.export.images)) if self.export.images else {})

    def split_settings(self, split: str) -> dict[str, Any]:
        return dict(split=self.splits[split])

    def summary(self) -> dict[str, str]:
        rule = ". Where shapes overlap, the smaller is on top, and the rest is background" * self.export.has_shapes
        lines = {split: f"the export's {own} split" for split, own in self.splits.items()}
        whole = dict(train="the whole export") if len(lines) == 1 else {}
        return dict(format=TITLES[self.export.format] + rule) | lines | whole

    def warnings(self, drafts: Sequence[Path]) -> Iterator[str]:
        unused = [
            pair.image
            for s, pairs in self.export.splits.items()
            if s not in self.splits.values()
            for pair in pairs
        ]
        if unused := [f for f in (*self.export.unlabelled, *unused) if not any(map(f.is_relative_to, drafts))]:
            yield f"These images have no annotation, and are not used: {format_list(unused)}."


def find_data(
    path: Path, images: str | None, masks: str | None, mask_ending: str | None, drafts: Sequence[Path]
) -> Layout | ExportLayout:
    """Flags that name folders ask for plain masks. So do masks that lie beside an export of shapes."""
    if (images, masks, mask_ending) != (None, None, None):
        try:
            return find_layout(path, images, masks, mask_ending)
        except DataError:
            if images is None or masks is not None or mask_ending is not None:
                raise
            folder = Path(os.path.abspath(path / images if (path / images).is_dir() else images))
            if folder.is_dir() and (export := find_export(path, images=folder)):
                return ExportLayout.of(path, export)
            raise
    if (
        drafts
        and not DraftList.read(path)
        and all(any(map(f.is_relative_to, drafts)) for f in list_images(Path(os.path.abspath(path)))[0])
    ):
        path = drafts[0]
    if DraftList.read(path) and (export := find_export(path)):
        return ExportLayout.of(path, export)
    export = find_export(path, ("voc", "roboflow"))
    if export and any(pair.image.exists() for pair in export.pairs):
        return ExportLayout.of(path, export)
    try:
        return find_layout(path, None, None, None)
    except DataError:
        if export := find_export(path, ("coco", "labelme", "yolo")) or export:
            return ExportLayout.of(path, export)
        raise


@dataclass(frozen=True)
class ExportClasses:
    """Like `Classes`. `export_names` has each class's name in the export, and `void` names or mask values."""

    names: list[str]
    export_names: list[str]
    void: list[Any]
    palette: list[list[int]]
    export: AnnotationSet

    def spec(self, orientation: str | None) -> MaskSpec:
        own = self.export.background
        background = self.export_names.index(own) if own in self.export_names else None
        spec = MaskSpec.of_indices(dict(classes=self.names, palette=self.palette, background=background))
        spec = replace(spec, orientation=orientation, export_names=self.export_names, assumed=True)
        return export_spec(self.export, spec, dict.fromkeys(self.void, 255), "")

    def settings(self, always: bool = True) -> dict[str, Any]:
        return dict(export_names=self.export_names, void_values=self.void)

    def summary(self) -> dict[str, str]:
        pairs = zip(self.names, self.export_names, strict=True)
        names = ", ".join(name if name == own else f"{name} (was {own})" for name, own in pairs)
        origin = self.export.sources[0].name if self.export.sources else "the shapes' labels"
        void = format_list(map(spelled, self.void)) or "only what the export marks as such"
        return dict(classes=f"{names}, from {origin} (--classes)", void=f"{void} (--void)")


def _void(export: AnnotationSet, given: Sequence[object]) -> list[Any]:
    void = []
    for text in map(str, given):
        named = match_names([text], [{name: index for index, name in enumerate(export.classes)}], "--void")
        value = export.classes[named[text]] if named else parse_value(text)
        if value is None and text.lower() != "none":
            raise DataError(
                f"--void {text} is no class of {export.source}. Choose from {', '.join(export.classes)}."
            )
        # A class is kept by name, since its value may change with the next export.
        void += [] if value is None else [(None if named else export.values.get(as_value(value))) or value]
    return void


def _renamed(own: list[str], given: list[str], source: object) -> list[str]:
    """The export's own names, in any order and with or without the background, change nothing."""
    matched = match_names(given, [{name: index for index, name in enumerate(own)}], "--classes")
    left_out = [name for index, name in enumerate(own) if index not in matched.values()]
    if len(matched) == len(given) and all(map(is_background, left_out)):
        return own
    if len(given) == len(own) and all(given[index] == name for name, index in matched.items()):
        return given
    raise DataError(
        f"--classes has {format_list(given)}, but {source} has {', '.join(own)}. Leave out --classes, or give a new "
        "name for each in that order. To leave a class out, name it with --void."
    )


def export_classes(
    export: AnnotationSet, given: Sequence[str] | None, void: Sequence[object] | None
) -> ExportClasses | None:
    """Returns None where the masks are to be read by value: the export has no names, or --classes has values."""
    file = class_file_of(given)
    named = {} if given is None or (file and any(map(file.samefile, export.sources))) else parse_classes(given)
    by_value = any(value is not None for value in named.values())
    if not export.classes or (by_value and not export.has_shapes):
        return None
    ignored = _void(export, void or ())
    own = [name for name in export.classes if name not in ignored]
    if len(own) < 2:
        raise DataError(
            f"{export.source} has fewer than two classes: {format_list(own)}. Label some, and check --void."
        )
    # With values, names are not in the order of the classes, and so can only repeat the export's own.
    names = _renamed(own, sorted(named) if by_value else list(named), export.source) if named else own
    if by_value and names != own:
        raise DataError(f"{export.source} has shapes, which have no values. Give --classes only names.")
    spare = [
        colour for colour in choose_palette(range(len(own)), {}) if tuple(colour) not in export.colours.values()
    ]
    colours = [export.colours.get(name) or ((0, 0, 0) if is_background(name) else spare.pop(0)) for name in own]
    distinct = len(set(map(tuple, colours))) == len(own)
    palette = [list(colour) for colour in colours] if distinct else choose_palette(range(len(own)), {})
    return ExportClasses(names, own, ignored, palette, export)
