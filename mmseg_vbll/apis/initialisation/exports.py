"""Tell a labelling tool's export from plain folders, and take the splits and the classes from it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmseg_vbll.apis.initialisation.classes import MaskClasses, class_file_of, parse_classes
from mmseg_vbll.apis.initialisation.layout import FolderLayout, find_layout, mask_folder
from mmseg_vbll.apis.initialisation.options import InitOptions
from mmseg_vbll.datasets.public import distinct_colours
from mmseg_vbll.errors import DataError, format_list, refuse
from mmseg_vbll.io.annotations import TITLES, AnnotationSet, find_annotations
from mmseg_vbll.io.annotations.answers import ANSWERS_FILE
from mmseg_vbll.io.annotations.class_names import is_background, match_names
from mmseg_vbll.io.annotations.drafts import DRAFTS_FILE, DraftList
from mmseg_vbll.io.annotations.formats import READERS
from mmseg_vbll.io.listing import Pairing, list_files, list_images
from mmseg_vbll.io.mask_values import as_value, format_value, parse_value
from mmseg_vbll.labels import MaskSpec
from mmseg_vbll.labels.by_name import drafts_among, spec_by_name


@dataclass(frozen=True)
class ExportLayout:
    """Like `FolderLayout`. `splits` has the export's split that serves as each of ours."""

    root: Path
    annotations: AnnotationSet
    splits: dict[str, str]
    undrawn: str = "background"
    # Masks that name no classes, with 21 values, are PASCAL VOC's.
    resembles = "voc"

    @classmethod
    def of(cls, path: Path, annotations: AnnotationSet) -> "ExportLayout":
        refuse(annotations.problems)
        # Contests publish test images without their labels.
        names = ("train", "val", "test")
        labelled = [name for name in names if any(pair.masks for pair in annotations.splits.get(name, ()))]
        if not labelled:
            raise DataError(
                f"{path} is {TITLES[annotations.format]}, but has no image with labels. Export the images too, or "
                "name their folder with --images."
            )
        return cls(path, annotations, {"train": labelled[0]} | {split: split for split in labelled[1:]})

    @property
    def may_hide_test_set(self) -> bool:
        return (
            self.splits["train"] == "train"
            and not self.annotations.originals
            and self.annotations.format != "answers"
        )

    def pairing(self, split: str) -> Pairing:
        return self.annotations.pairing(self.splits[split])

    def settings(self) -> dict[str, Any]:
        settings = dict(type="ExportDataset", data_root=str(self.root.resolve()), format=self.annotations.format)
        settings |= {} if self.undrawn == "background" else dict(undrawn=self.undrawn)
        return settings | (dict(images=str(self.annotations.images)) if self.annotations.images else {})

    def split_settings(self, split: str) -> dict[str, Any]:
        return dict(split=self.splits[split])

    def summary(self) -> dict[str, str]:
        lines = dict(format=TITLES[self.annotations.format])
        if self.annotations.has_shapes and self.annotations.format != "answers":
            rest = self.undrawn.replace("-beside-strokes", " in images with points or lines")
            lines["format"] += f". Where shapes overlap, the smaller is on top, and the rest is {rest} (--undrawn)"
        if len(self.splits) == 1:
            return lines | dict(train="the whole export")
        return lines | {split: f"the export's {source} split" for split, source in self.splits.items()}

    def warnings(self, drafts: Sequence[Path]) -> list[str]:
        unused = list(self.annotations.unlabelled)
        for name, pairs in self.annotations.splits.items():
            if name not in self.splits.values():
                unused += [pair.image for pair in pairs]
        unused = [image for image in unused if not any(map(image.is_relative_to, drafts))]
        return [f"These images have no annotation, and are not used: {format_list(unused)}."] if unused else []


Layout = FolderLayout | ExportLayout


def _layout_from_flags(options: InitOptions) -> Layout:
    """Flags that name folders ask for plain masks. Failing that, --images alone may complete an export."""
    path, images = options.data, options.images
    try:
        return find_layout(path, images, options.masks, options.mask_suffix)
    except DataError:
        if images is not None and options.masks is None and options.mask_suffix is None:
            folder = Path(os.path.abspath(path / images if (path / images).is_dir() else images))
            if folder.is_dir() and (annotations := find_annotations(path, images=folder)):
                return ExportLayout.of(path, annotations)
        raise


def _check_only_answers(path: Path, drafts: Sequence[Path]) -> None:
    """`teach` may have written into a folder that has labels of its own. They would go unread."""
    root = Path(os.path.abspath(path))
    files = [
        file for file in list_files(root) if not (file.name[0] == "." or any(map(file.is_relative_to, drafts)))
    ]
    exports = (READERS[name](root, files) for name in ("voc", "roboflow", "coco", "labelme", "yolo"))
    if masks := mask_folder(path):
        others = f"the masks in {path / masks}"
    elif export := next(filter(None, exports), None):
        others = f"other labels ({TITLES[export.format]})"
    else:
        return
    raise DataError(
        f"{path} holds both answers from `teach` and {others}, which are two sources. Move {ANSWERS_FILE}, "
        "config.py, model.pth and any `start` folder to a new folder. Then give either folder, or both."
    )


def _detect_layout(path: Path, drafts: Sequence[Path]) -> Layout:
    """Try answers, drafts, exports of masks, plain masks and exports of shapes, in that order."""
    if annotations := find_annotations(path, ["answers"]):
        _check_only_answers(path, drafts)
        return ExportLayout.of(path, annotations)
    if drafts and not DraftList.read(path):
        images = list_images(Path(os.path.abspath(path)))[0]
        if all(any(map(image.is_relative_to, drafts)) for image in images):
            path = drafts[0]
    if DraftList.read(path) and (annotations := find_annotations(path)):
        return ExportLayout.of(path, annotations)
    annotations = find_annotations(path, ("voc", "roboflow"))
    if annotations and any(pair.image.exists() for pair in annotations.pairs):
        return ExportLayout.of(path, annotations)
    try:
        return find_layout(path, None, None, None)
    except DataError:
        if annotations := find_annotations(path, ("coco", "labelme", "yolo")) or annotations:
            return ExportLayout.of(path, annotations)
        raise


def find_data(options: InitOptions) -> tuple[Layout, list[Path]]:
    """Return the data's layout, and the folders of corrected drafts that are to be joined to it."""
    root = Path(os.path.abspath(options.data))
    files = list_files(root) if root.is_dir() else []
    drafts = drafts_among((file for file in files if file.name == DRAFTS_FILE), root)
    has_flags = (options.images, options.masks, options.mask_suffix) != (None, None, None)
    layout = _layout_from_flags(options) if has_flags else _detect_layout(options.data, drafts)
    train = Path(os.path.abspath(layout.root))
    if isinstance(layout, FolderLayout):
        layout, train = layout.without_unlabelled_test(), train / layout.splits["train"].images
    return layout, [folder for folder in drafts if not train.is_relative_to(folder)]


@dataclass(frozen=True)
class ExportClasses:
    """Like `MaskClasses`. `export_names` has each class's name in the export, and `void` names or mask values."""

    names: list[str]
    export_names: list[str]
    void: list[Any]
    palette: list[list[int]]
    annotations: AnnotationSet

    def spec(self, orientation: str | None) -> MaskSpec:
        name = self.annotations.background
        background = self.export_names.index(name) if name in self.export_names else None
        spec = MaskSpec.of_indices(dict(classes=self.names, palette=self.palette, background=background))
        spec = replace(spec, orientation=orientation, export_names=self.export_names, assumed=True)
        return spec_by_name(self.annotations, spec, dict.fromkeys(self.void, 255), "")

    def settings(self) -> dict[str, Any]:
        return dict(export_names=self.export_names, void_values=self.void)

    def summary(self) -> dict[str, str]:
        pairs = zip(self.names, self.export_names, strict=True)
        names = ", ".join(new if new == old else f"{new} (was {old})" for new, old in pairs)
        origin = self.annotations.sources[0].name if self.annotations.sources else "the shapes' labels"
        void = format_list(map(format_value, self.void)) or "only what the export marks as such"
        return dict(classes=f"{names}, from {origin} (--classes)", void=f"{void} (--void)")


Classes = MaskClasses | ExportClasses


def _void(annotations: AnnotationSet, given: Sequence[object]) -> list[Any]:
    """Parse --void. A class is kept by name, since its value may change with the next export."""
    void: list[Any] = []
    for text in map(str, given):
        named = match_names([text], [{name: index for index, name in enumerate(annotations.classes)}], "--void")
        if named:
            void.append(annotations.classes[named[text]])
        elif (value := parse_value(text)) is not None:
            void.append(annotations.values.get(as_value(value)) or value)
        elif text.lower() != "none":
            raise DataError(
                f"--void {text} is no class of {annotations.source}. Choose from {', '.join(annotations.classes)}."
            )
    return void


def _renamed(export_names: list[str], given: list[str], source: object) -> list[str]:
    """Apply --classes. The export's names, in any order and with or without the background, change nothing."""
    matched = match_names(given, [{name: index for index, name in enumerate(export_names)}], "--classes")
    left_out = [name for index, name in enumerate(export_names) if index not in matched.values()]
    if len(matched) == len(given) and all(map(is_background, left_out)):
        return export_names
    if len(given) == len(export_names) and all(given[index] == name for name, index in matched.items()):
        return given
    raise DataError(
        f"--classes has {format_list(given)}, but {source} has {', '.join(export_names)}. "
        "Leave out --classes, or give a new name for each in that order. "
        "To leave a class out, name it with --void."
    )


def _palette(annotations: AnnotationSet, names: list[str]) -> list[list[int]]:
    """Return the export's colours, with others for the classes that have none, if all are then distinct."""
    stated = annotations.colours
    spare = [colour for colour in distinct_colours(len(names)) if tuple(colour) not in stated.values()]
    colours = [stated.get(name) or ((0, 0, 0) if is_background(name) else spare.pop(0)) for name in names]
    are_distinct = len(set(map(tuple, colours))) == len(names)
    return list(map(list, colours)) if are_distinct else distinct_colours(len(names))


def export_classes(annotations: AnnotationSet, options: InitOptions, alone: bool) -> ExportClasses | None:
    """Returns None where the masks are to be read by value: the export has no names, or --classes has values.

    Unless it is used `alone`, one class is enough.
    """
    file = class_file_of(options.classes)
    is_exports_file = file is not None and any(map(file.samefile, annotations.sources))
    named = {} if options.classes is None or is_exports_file else parse_classes(options.classes)
    by_value = any(value is not None for value in named.values())
    if not annotations.classes or (by_value and not annotations.has_shapes):
        return None
    ignored = _void(annotations, options.void or ())
    export_names = [name for name in annotations.classes if name not in ignored]
    if len(export_names) < 1 + alone:
        raise DataError(
            f"{annotations.source} has fewer than two classes: {format_list(export_names)}. "
            "Label some, and check --void."
        )
    # With values, names are not in the order of the classes, and so can only repeat the export's own.
    given = sorted(named) if by_value else list(named)
    names = _renamed(export_names, given, annotations.source) if given else export_names
    if by_value and names != export_names:
        raise DataError(f"{annotations.source} has shapes, which have no values. Give --classes only names.")
    return ExportClasses(names, export_names, ignored, _palette(annotations, export_names), annotations)
