"""The formats that keep masks as pictures: our drafts as PNG, Roboflow's masks, and PASCAL VOC's layout."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.io.annotations.annotation_set import AnnotationSet, split_of
from mmseg_vbll.io.annotations.class_names import BACKGROUND, IGNORED, is_background, name_key, read_class_file
from mmseg_vbll.io.annotations.drafts import (
    BLACK,
    DRAFTS_FILE,
    VOID_COLOUR,
    Colour,
    Draft,
    DraftList,
    ImageCopies,
    Legend,
    voc_colour,
)
from mmseg_vbll.io.annotations.shapes import VOID, ShapeAnnotation, Size
from mmseg_vbll.io.atomic import atomic_write, write_text
from mmseg_vbll.io.geotiff import write_sidecar
from mmseg_vbll.io.listing import Pair, group_by_name, is_image, list_images, pair_files, without_extension
from mmseg_vbll.io.mask_values import Value, as_value, format_value
from mmseg_vbll.io.text_files import MEBIBYTE, parsing, read_text

_PNG_IMAGES, _PNG_MASKS = "images", "masks"
_ROBOFLOW_CLASSES, _ROBOFLOW_ENDING = "_classes.csv", "_mask.png"
_VOC_IMAGES, _VOC_MASKS = "JPEGImages", "SegmentationClass"
# The `Software` tag of the masks that we write.
_DRAFT_TAG = "mmseg-vbll draft"


def is_annotation_mask(file: Path, root: Path) -> bool:
    """Whether a picture that was found under `root` is a mask of these formats, and so no image to predict on."""
    if file.name.endswith(_ROBOFLOW_ENDING) and file.with_name(_ROBOFLOW_CLASSES).is_file():
        return True
    return any(
        (folder.name.startswith("Segmentation") and (folder.parent / _VOC_IMAGES).is_dir())
        or (folder.name == _PNG_MASKS and (folder.parent / DRAFTS_FILE).is_file())
        for folder in file.parents
        if root in folder.parents
    )


def _without_image(name: str, images: Path, masks: Iterable[Path]) -> Pair:
    """A pair whose image is absent. It gets the path that the image would have in the folder `images`."""
    return Pair(name, images / f"{name}.jpg", tuple(masks))


def _write_mask(path: Path, labels: np.ndarray, colours: Mapping[int, Colour], mode: str) -> None:
    mask = Image.fromarray(labels.astype(np.uint8))
    mask.putpalette([channel for index in range(256) for channel in colours.get(index, VOID_COLOUR)])
    tags = PngImagePlugin.PngInfo()
    tags.add_text("Software", _DRAFT_TAG)
    with atomic_write(path) as file:
        mask.convert(mode).save(file, "PNG", pnginfo=tags)


def write_png(folder: Path, drafts: Iterable[Draft], legend: Legend, copies: ImageCopies) -> None:
    for draft in drafts:
        name, _ = copies.write(draft, folder / _PNG_IMAGES)
        _write_mask(folder / _PNG_MASKS / f"{name}.png", draft.labels, dict(enumerate(legend.colours)), "P")
        if draft.grid:
            write_sidecar(folder / _PNG_MASKS / f"{name}.png", draft.grid)


def read_png(root: Path, files: Sequence[Path]) -> AnnotationSet | None:
    """Drafts as PNG: images/ and masks/, whose classes are in drafts.json."""
    if not (drafts := DraftList.read(root)) or drafts.reader != "png":
        return None
    # By colour, since an editor may renumber the palette.
    values: dict[Value, str | None] = {as_value(colour): name for name, colour in drafts.classes.items()}
    annotations = AnnotationSet("png", root, values | {VOID_COLOUR: None}, [root / DRAFTS_FILE], by_colour=True)
    annotations.indices = {**dict(enumerate(drafts.classes)), VOID: None}
    pairing = pair_files(root / _PNG_IMAGES, root / _PNG_MASKS)
    for pair in pairing.pairs:
        if pair.masks:
            annotations.add("train", pair)
        else:
            annotations.unlabelled.append(pair.image)
    for mask in pairing.unused:
        name = without_extension(mask.relative_to(root / _PNG_MASKS).as_posix())
        annotations.orphans.append(_without_image(name, root / _PNG_IMAGES, [mask]))
    return annotations


def _roboflow_classes(sources: Sequence[Path]) -> dict[Value, str | None]:
    names: dict[int, str] = {}
    for source in sources:
        for name, value in read_class_file(source).items():
            if not isinstance(value, int):
                raise DataError(f"{source} gives {name!r} no pixel value. Write each line as `2, weed`.")
            if name_key(other := names.setdefault(value, name)) != name_key(name):
                raise DataError(
                    f"{source} calls {value} {name!r}, but it is also {other!r}. Export all splits together."
                )
    return {value: names[value] for value in sorted(names)}


def read_roboflow(root: Path, files: Sequence[Path]) -> AnnotationSet | None:
    """NAME_mask.png beside each image, and _classes.csv in each split's folder."""
    with_masks = {file.parent for file in files if file.name.lower().endswith(_ROBOFLOW_ENDING)}
    class_files = [file for file in files if file.name == _ROBOFLOW_CLASSES]
    if not (sources := [file for file in class_files if file.parent in with_masks]):
        return None
    annotations = AnnotationSet("roboflow", root, _roboflow_classes(sources), sources)
    for folder in (source.parent for source in sources):
        pairing, prefix = pair_files(folder, folder, "", _ROBOFLOW_ENDING), folder.relative_to(root)
        for pair in pairing.pairs:
            annotations.add(split_of(prefix), replace(pair, name=(prefix / pair.name).as_posix()))
        for mask in pairing.unused:
            stem = mask.name.removesuffix(_ROBOFLOW_ENDING)
            annotations.orphans.append(Pair((prefix / stem).as_posix(), mask.with_name(f"{stem}.jpg"), (mask,)))
    without_masks = {file.parent for file in class_files} - with_masks
    annotations.unlabelled = [file for file in files if file.parent in without_masks and is_image(file)]
    return annotations


def write_cvat(folder: Path, drafts: Iterable[Draft], legend: Legend, copies: ImageCopies) -> None:
    """VOC's layout, which CVAT imports as "Segmentation mask 1.1"."""
    for name in legend.names:
        if ":" in name or name.startswith("#") or name == "ignored":
            raise ConfigError(
                f"CVAT's labelmap.txt cannot hold the class {name!r}. Choose coco: CVAT reads it too."
            )
    foreground = {label: entry for label, entry in legend.entries.items() if label != legend.background}
    background = {} if legend.background is None else {legend.background: BLACK}
    class_colours = {label: colour for label, (_, colour) in foreground.items()} | background
    # CVAT makes a shape of each object. Without objects, the background would be a shape too.
    class_numbers = np.zeros(VOID + 1, int)
    class_numbers[list(foreground)] = range(1, len(foreground) + 1)
    object_colours = {number: voc_colour(number) for number in range(256)}
    names = []
    for draft in drafts:
        name, _ = copies.write(draft, folder / _VOC_IMAGES)
        _write_mask(folder / _VOC_MASKS / f"{name}.png", draft.labels, class_colours, "RGB")
        numbers, objects = class_numbers[draft.labels], draft.object_numbers()
        # With more objects than VOC has colours, each class is one shape.
        if len(foreground) + int(objects.max()) < len(object_colours):
            numbers = np.where(objects, len(foreground) + objects, numbers)
        _write_mask(folder / "SegmentationObject" / f"{name}.png", numbers, object_colours, "RGB")
        names.append(name)
    write_text(folder / "ImageSets/Segmentation/default.txt", "".join(f"{name}\n" for name in names))
    lines = [f"{name}:{format_value(colour)}::\n" for name, colour in [(BACKGROUND, BLACK), *foreground.values()]]
    write_text(folder / "labelmap.txt", "".join(lines))


def _add_voc_classes(annotations: AnnotationSet, path: Path) -> None:
    """Read CVAT's labelmap.txt or labelme2voc's class_names.txt."""
    listed = {name: value for name, value in read_class_file(path).items() if name != "ignored"}
    annotations.sources.append(path)
    annotations.by_colour = by_colour = any(isinstance(value, tuple) for value in listed.values())
    has_values, has_background = None not in listed.values(), any(map(is_background, listed))
    if not has_values and path.name != "labelmap.txt":
        if not has_background:
            raise DataError(
                f"{path} has no background, so its first name could be 0 or 1. Write each as NAME,VALUE."
            )
        if not is_background(first := next(iter(listed))):
            annotations.problems.append(
                f"{path} starts with {first!r} and not with the background, so that may be a title. Remove it, or "
                "write each line as NAME,VALUE."
            )
    if not has_background and {0, BLACK}.isdisjoint(listed.values()):
        listed = {BACKGROUND: BLACK if by_colour else 0, **listed}

    values = annotations.values
    for index, (name, given) in enumerate(listed.items()):
        value = index if given is None else as_value(given)
        if (other := values.setdefault(value, name)) != name:
            raise DataError(
                f"{path} gives {other!r} and {name!r} the same value, {format_value(value)}, so the masks "
                "cannot tell them apart. Give each its own colour, and export again."
            )
    annotations.colours = {name: value for name, value in listed.items() if isinstance(value, tuple)}
    if not has_values:
        # Datumaro then paints RGB masks with VOC's colour map.
        annotations.colours = {name: voc_colour(index) for index, name in enumerate(listed)}
        for name, colour in annotations.colours.items():
            values.setdefault(as_value(colour), name)
    # Masks of one channel hold line numbers. Those agree with the colours only if black comes first.
    if by_colour and next(iter(values)) == 0:
        for index, name in enumerate(listed):
            values.setdefault(index, name)
    values |= {value: None for value, name in values.items() if name == IGNORED}
    values.setdefault(VOID_COLOUR, None)
    if not by_colour:
        values.setdefault(VOID, None)


class _NoShapes(ShapeAnnotation):
    """An image that is all background."""

    def shapes(self, size: Size) -> tuple[()]:
        return ()


def _is_untouched_draft(mask: Path) -> bool:
    with suppress(OSError, Image.DecompressionBombError), Image.open(mask) as file:
        return file.info.get("Software") == _DRAFT_TAG
    return False


def _voc_split_lists(folder: Path) -> list[Path]:
    lists = sorted((folder / "ImageSets/Segmentation").glob("[!.]*.txt"))
    # VOC's trainval.txt and aug.txt repeat the other lists.
    repeats = ("trainval", "aug", "trainaug", "train_aug") if any(path.stem == "train" for path in lists) else ()
    return [path for path in lists if path.stem not in repeats]


def _voc_members(lists: Sequence[Path], known_names: Collection[str]) -> list[tuple[str, str]]:
    """The split and the name of each image in the lists."""
    members = []
    for path in lists:
        with parsing(path, "a list of images"):
            lines = read_text(path, 64 * MEBIBYTE).replace("\\", "/").splitlines()
        for name in (line.strip().strip('"') for line in lines if line.strip()):
            # Some lists give extensions. But the name of a.jpg.png is a.jpg.
            members.append((split_of(path.stem), name if name in known_names else without_extension(name)))
    return list(dict.fromkeys(members))


def _add_voc_pairs(annotations: AnnotationSet, masks: Path, lists: Sequence[Path], labelmap: Path | None) -> None:
    """`labelmap` is given if CVAT's export was unzipped over our drafts. Drafts that are left are then stale."""
    usual_images = masks.parent / _VOC_IMAGES
    images = usual_images if usual_images.is_dir() else masks.parent / "images"
    with_image = {pair.name: pair for pair in pair_files(images, masks).pairs}
    paired = {mask for pair in with_image.values() for mask in pair.masks}
    pairs = {
        name: _without_image(name, usual_images, files)
        for name, files in group_by_name(list_images(masks)[0], masks, "").items()
        if paired.isdisjoint(files)
    } | with_image
    members = _voc_members(lists, pairs) if lists else [(split_of(Path(name).parent), name) for name in with_image]
    splits, names = {split for split, _ in members}, {name for _, name in members}
    annotations.orphans = orphans = [pair for name, pair in pairs.items() if pair.masks and name not in names]
    if orphans and (empty := [path for path in lists if split_of(path.stem) not in splits]):
        annotations.problems.append(f"{empty[0]} is empty, while {orphans[0].name} is in no list. Add it there.")
    # Datumaro writes no mask for an image whose shapes were all deleted. But an orphan may be the missing mask.
    no_shapes = (_NoShapes(labelmap),) if labelmap and not orphans else ()
    for split, name in members:
        pair = pairs.get(name) or _without_image(name, usual_images, ())
        current = tuple(mask for mask in pair.masks if not (labelmap and _is_untouched_draft(Path(mask))))
        annotations.add(split, replace(pair, masks=current or no_shapes))


def read_voc(root: Path, files: Sequence[Path]) -> AnnotationSet | None:
    """PASCAL VOC's layout, which CVAT's mask export and labelme2voc also write."""
    all_folders = {folder for parent in {file.parent for file in files} for folder in (parent, *parent.parents)}
    voc_folders = {folder.parent for folder in all_folders if folder.name in (_VOC_MASKS, f"{_VOC_MASKS}PNG")}
    if len(voc_folders) != 1:
        return None
    (folder,) = voc_folders
    lists = _voc_split_lists(folder)
    # Older versions of labelme2voc put arrays in the usual folder.
    masks = folder / f"{_VOC_MASKS}PNG" if (folder / f"{_VOC_MASKS}PNG").is_dir() else folder / _VOC_MASKS
    class_file = next(filter(Path.is_file, (folder / "labelmap.txt", folder / "class_names.txt")), None)
    if not (lists or class_file or masks.name != _VOC_MASKS):
        return None
    annotations = AnnotationSet("voc", root, {}, [])
    if class_file:
        _add_voc_classes(annotations, class_file)
    # Datumaro, which CVAT exports with, gives labelmap.txt a heading. Our drafts have none.
    drafts = DraftList.read(root)
    over_drafts = drafts and class_file and read_text(class_file).startswith("# label:")
    if drafts and not over_drafts and any(root.glob("annotations/instances*.json")):
        # The corrections were exported as COCO, and unzipped over the drafts.
        return None
    _add_voc_pairs(annotations, masks, lists, class_file if over_drafts else None)
    return annotations
