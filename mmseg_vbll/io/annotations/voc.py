"""PASCAL VOC's layout, which CVAT's mask export and labelme2voc also write."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from PIL import Image

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.annotations.class_files import read_class_file
from mmseg_vbll.io.annotations.draft_list import DraftList
from mmseg_vbll.io.annotations.drawing import ShapeAnnotation, Size
from mmseg_vbll.io.annotations.export import AnnotationSet, split_of
from mmseg_vbll.io.annotations.names import BACKGROUND, is_background, is_ignored
from mmseg_vbll.io.listing import Pair, by_name, list_images, pair_files, without_extension
from mmseg_vbll.io.masks import as_value, spelled
from mmseg_vbll.io.text_files import MEBIBYTE, parsing, read_text

IMAGES, MASKS = "JPEGImages", "SegmentationClass"
#: The `Software` of the masks that `pick` writes.
DRAFT_TAG = "mmseg-vbll draft"


def voc_colour(index: int) -> tuple[int, ...]:
    """VOC deals an index's bits to red, green and blue in turn, from the top: 1 is 128,0,0."""
    return tuple(
        sum((index >> 3 * place + channel & 1) << 7 - place for place in range(3)) for channel in range(3)
    )


VOID_COLOUR = voc_colour(255)


def _add_classes(export: AnnotationSet, path: Path) -> None:
    listed = {name: value for name, value in read_class_file(path).items() if name != "ignored"}
    export.sources.append(path)
    export.by_colour = any(isinstance(value, tuple) for value in listed.values())
    stated = None not in listed.values()
    if not any(map(is_background, listed)) and not stated and path.name != "labelmap.txt":
        raise DataError(f"{path} has no background, so its first name could be 0 or 1. Write each as NAME,VALUE.")
    if not stated and path.name != "labelmap.txt" and not is_background(first := next(iter(listed))):
        export.problems.append(
            f"{path} starts with {first!r} and not with the background, so that may be a title. Remove it, or "
            "write each line as NAME,VALUE."
        )
    if not any(map(is_background, listed)) and not {0, (0, 0, 0)} & {*listed.values()}:
        listed = {BACKGROUND: (0, 0, 0) if export.by_colour else 0, **listed}
    for index, (name, given) in enumerate(listed.items()):
        value = index if given is None else as_value(given)
        if (other := export.values.setdefault(value, name)) != name:
            raise DataError(
                f"{path} gives {other!r} and {name!r} the same value, {spelled(value)}, so the masks cannot tell "
                "them apart. Give each its own colour, and export again."
            )
    export.colours = {name: value for name, value in listed.items() if isinstance(value, tuple)}
    if not stated:
        # Datumaro then paints RGB masks with VOC's colour map.
        export.colours = {name: voc_colour(index) for index, name in enumerate(listed)}
        for name, colour in export.colours.items():
            export.values.setdefault(as_value(colour), name)
    # Masks of one channel hold line numbers. Those agree with the colours only if black comes first.
    if export.by_colour and next(iter(export.values)) == 0:
        for index, name in enumerate(listed):
            export.values.setdefault(index, name)
    export.values |= {value: None for value, name in export.values.items() if is_ignored(name or "")}
    export.values.setdefault(VOID_COLOUR, None)
    if not export.by_colour:
        export.values.setdefault(255, None)


class _Blank(ShapeAnnotation):
    """All background."""

    def shapes(self, size: Size) -> tuple[()]:
        return ()


def _is_draft(mask: Path) -> bool:
    with suppress(OSError, Image.DecompressionBombError), Image.open(mask) as file:
        return file.info.get("Software") == DRAFT_TAG
    return False


def _split_lists(folder: Path) -> list[Path]:
    lists = sorted((folder / "ImageSets/Segmentation").glob("[!.]*.txt"))
    # VOC's trainval.txt and aug.txt repeat the other lists.
    repeats = ("trainval", "aug", "trainaug", "train_aug") if any(path.stem == "train" for path in lists) else ()
    return [path for path in lists if path.stem not in repeats]


def read(root: Path, files: Sequence[Path]) -> AnnotationSet | None:
    parents = {file.parent for file in files}
    above = {folder for parent in parents for folder in (parent, *parent.parents)}
    folders = {folder.parent for folder in above if folder.name in (MASKS, f"{MASKS}PNG")}
    if len(folders) != 1:
        return None
    (folder,) = folders
    lists = _split_lists(folder)
    # Older versions of labelme2voc put arrays in the usual folder.
    masks = folder / f"{MASKS}PNG" if (folder / f"{MASKS}PNG").is_dir() else folder / MASKS
    class_file = next(filter(Path.is_file, (folder / "labelmap.txt", folder / "class_names.txt")), None)
    if not (lists or class_file or masks.name != MASKS):
        return None
    export = AnnotationSet("voc", root, {}, [])
    if class_file:
        _add_classes(export, class_file)
    # Datumaro, which CVAT exports with, gives labelmap.txt a heading. Our drafts have none.
    drafts = DraftList.read(root)
    exported = class_file if drafts and class_file and read_text(class_file).startswith("# label:") else None
    if drafts and not exported and any(root.glob("annotations/instances*.json")):
        # The corrections were exported as COCO, and unzipped over the drafts.
        return None

    images = folder / IMAGES if (folder / IMAGES).is_dir() else folder / "images"
    pairs = {pair.name: pair for pair in pair_files(images, masks).pairs}
    paired = {mask for pair in pairs.values() for mask in pair.masks}
    orphans = {
        name: Pair(name, folder / IMAGES / f"{name}.jpg", tuple(own))
        for name, own in by_name(list_images(masks)[0], masks, "").items()
        if paired.isdisjoint(own)
    }
    chosen = [] if lists else [(split_of(Path(name).parent), name) for name in pairs]
    for path in lists:
        with parsing(path, "a list of images"):
            lines = read_text(path, 64 * MEBIBYTE).replace("\\", "/").splitlines()
        for line in (line.strip().strip('"') for line in lines if line.strip()):
            # Some lists give extensions. But the name of a.jpg.png is a.jpg.
            name = line if line in pairs or line in orphans else without_extension(line)
            chosen.append((split_of(path.stem), name))
    names = {name for _, name in chosen}
    export.orphans = [pair for name, pair in (orphans | pairs).items() if pair.masks and name not in names]
    if export.orphans and (empty := [path for path in lists if split_of(path.stem) not in dict(chosen)]):
        export.problems.append(f"{empty[0]} is empty, while {export.orphans[0].name} is in no list. Add it there.")
    # Datumaro writes no mask for an image whose shapes were all deleted, so its draft may have survived. But a
    # mask that matches no image may be the missing one.
    blank = (_Blank(exported),) if exported and not export.orphans else ()
    for split, name in dict.fromkeys(chosen):
        pair = pairs.get(name) or orphans.get(name) or Pair(name, folder / IMAGES / f"{name}.jpg", ())
        own = tuple(mask for mask in pair.masks if not (exported and _is_draft(Path(mask))))
        export.add(split, replace(pair, masks=own or blank))
    return export
