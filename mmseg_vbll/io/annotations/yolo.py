"""Read YOLO segmentation: a text file for each image, with a class and a polygon on each line."""

import json
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import cv2
import numpy as np
import yaml

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.annotations.annotation_set import AnnotationSet, number_classes, split_of
from mmseg_vbll.io.annotations.class_names import checked_name, read_class_file
from mmseg_vbll.io.annotations.shapes import VOID, Patch, ShapeAnnotation, Size, box_around, check_outlines
from mmseg_vbll.io.listing import Pair, is_image, list_images, without_extension
from mmseg_vbll.io.mask_values import parse_value
from mmseg_vbll.io.text_files import MEBIBYTE, parsing, read_text

_MAX_BYTES = 64 * MEBIBYTE
_CLASS_FILES = ("classes.txt", "obj.names")


class _Loader(yaml.SafeLoader):
    """Leaves every word but null as it is written. YAML would read the names `no` and `010` as False and 8."""

    yaml_implicit_resolvers: ClassVar = {
        letter: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for letter, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def _rasterise(normalised: np.ndarray, size: Size) -> Patch:
    """Drawn as Ultralytics does: each point is the pixel that it falls in, and the outline is included."""
    # The margin undoes rounding in the file, where pixel 10 of 48 is 0.208333, or 9.99998.
    points = ((normalised + 1e-5) * size[::-1]).astype(np.int32)
    check_outlines([points], size)
    left, top, right, bottom = box_around(points, size)
    canvas = np.zeros((bottom - top, right - left), np.uint8)
    return Patch(top, left, cv2.fillPoly(canvas, [points - np.array([left, top], np.int32)], 1).view(bool))


@dataclass(frozen=True)
class YoloShapes(ShapeAnnotation):
    """`values` has the mask value of each class number.

    An empty file is all background. So is an absent one, unless a `stray` file of labels matches no image.
    """

    values: dict[int, int] = field(compare=False)
    stray: Path | None = None

    def read_bytes(self) -> bytes:
        return super().read_bytes() if os.path.lexists(self.path) else os.fsencode(self.stray or "")

    def shapes(self, size: Size) -> Iterator[tuple[int, Patch]]:
        if self.stray and not os.path.lexists(self.path):
            raise DataError(
                f"{self} does not exist, while {self.stray} matches no image. Rename or remove that file, or add "
                "an empty one for an image with no objects."
            )
        lines = read_text(self.path, _MAX_BYTES).splitlines() if os.path.lexists(self.path) else []
        for line_number, line in enumerate(lines, 1):
            if not (numbers := np.array(line.split(), float)).size:
                continue
            if len(numbers) == 5:
                raise DataError(
                    f"{self} has a box on line {line_number}. Draw its polygon, or export segmentations."
                )
            if len(numbers) < 7 or len(numbers) % 2 == 0:
                raise ValueError(f"line {line_number} is not a class and three or more pairs of x and y")
            if numbers[0] not in self.values:
                raise ValueError(f"line {line_number} has the class {numbers[0]:g}, which is not among the names")
            if not np.abs(numbers[1:] - 0.5).max() <= 1:
                raise ValueError(f"the coordinates on line {line_number} do not run from 0 to 1")
            yield self.values[numbers[0]], _rasterise(numbers[1:].reshape(-1, 2), size)


def _find_settings(root: Path, files: Sequence[Path]) -> tuple[Path, dict[str, Any]] | None:
    """Find data.yaml or a class file. `root` may be a split's folder, or its labels, within the export."""
    above = [file for folder in root.parents[:2] for file in sorted(folder.glob("data*.y*ml"))]
    above += [root.parent / name for name in _CLASS_FILES]
    unnamed = None
    for candidates in ([file for file in files if file.parent == root], above, files):
        with_names = {}
        for path in (file for file in candidates if file.suffix in (".yaml", ".yml") and file.is_file()):
            with parsing(path, "YOLO's settings"):
                settings = yaml.load(read_text(path), _Loader)
            if isinstance(settings, dict) and settings.get("names"):
                with_names[path] = settings
            elif isinstance(settings, dict) and settings.keys() & {"nc", "names", "train"}:
                unnamed = unnamed or (path, settings)
        if len(with_names) > 1:
            raise DataError(
                f"{' and '.join(map(str, with_names))} each name classes. Give one in place of the folder."
            )
        if with_names:
            return with_names.popitem()
        for path in (file for file in candidates if file.name in _CLASS_FILES and file.is_file()):
            listed = read_class_file(path)
            names = list(listed) if None in listed.values() else {value: name for name, value in listed.items()}
            source, settings = unnamed or (path, {})
            return source, settings | dict(names=names)
    return unnamed


def _parse_int(text: object, what: str) -> int:
    if not isinstance(number := parse_value(str(text)) if isinstance(text, str | int) else None, int):
        raise ValueError(f"{what} is not a whole number")
    return number


def _class_names(source: Path, settings: dict[str, Any]) -> dict[int, str]:
    if "kpt_shape" in settings:
        raise DataError(f"{source} is for keypoints. Export the data for segmentation.")
    count = None if settings.get("nc") is None else _parse_int(settings["nc"], "nc")
    names = settings.get("names") or [f"class_{number}" for number in range(count or 0)[: VOID + 1]]
    if not (names and isinstance(names, list | dict)):
        raise ValueError("it needs `names`, as a list such as [crop, weed], or their number as `nc`")
    if settings.get("names") and count not in (None, len(names)):
        raise ValueError(f"nc is {count}, but there are {len(names)} names")
    entries = enumerate(names) if isinstance(names, list) else names.items()
    return dict(sorted((_parse_int(key, "a key of `names`"), checked_name(name, source)) for key, name in entries))


def _locate(entry: str, folders: Sequence[Path]) -> Path | None:
    """Paths are often those of another machine, or start with a `..` too many, so their ends are tried too."""
    parts = Path(entry.strip().replace("\\", "/")).parts
    tails = (Path(*parts[start:]) for start in range(max(len(parts) - 1, 1)))
    options = [folder / tail for tail in tails for folder in folders]
    # A copy of the export must be read in place of the original that its paths name.
    options.sort(key=lambda path: folders[0] not in Path(os.path.normpath(path)).parents)
    return next((Path(os.path.normpath(path)) for path in options if path.exists()), None)


def _listed_images(source: Path, settings: dict[str, Any], absent: list[str]) -> Iterator[tuple[str, Path]]:
    """Each image with its split. Entries that do not exist are added to `absent`."""
    folders = [source.parent, source.parent / (settings.get("path") or "")]
    for split in ("train", "val", "test"):
        entries = settings.get(split) or []
        for entry in [entries] if isinstance(entries, str) else entries:
            if (path := _locate(entry, folders)) is None:
                absent.append(f"{entry} for {split}")
            elif path.is_dir():
                yield from ((split, image) for image in list_images(path)[0])
            else:
                for line in filter(str.strip, read_text(path, _MAX_BYTES).splitlines()):
                    yield split, _locate(line, [path.parent, *folders]) or path.parent / line.strip()


def _replace_folder(path: Path, old: str, new: str) -> Path:
    """Replace the last folder named `old`."""
    parts = list(path.parts)
    if old in parts[:-1]:
        parts[len(parts) - 1 - parts[::-1].index(old)] = new
    return Path(*parts)


def _loose_path(text: Path) -> Path:
    """A label file's path without its case, stray spaces and extensions, as in `A .jpg.TXT`."""
    stem = without_extension(text.name.casefold().removesuffix(".txt").removesuffix(".txt"))
    return Path(unicodedata.normalize("NFC", str(text.parent).casefold()), f"{stem.strip()}.txt")


def _classes_in(text: Path, limit: int = 256) -> set[int]:
    """The class numbers in a file's first `limit` characters. There are none in text of another kind."""
    with parsing(text, "shapes"), text.open(encoding="utf-8-sig", errors="replace") as file:
        lines = [line.split(maxsplit=4) for line in file.read(limit).replace("\0", "").splitlines()]
    numbers = (parse_value(words[0].lstrip("\ufffd")) for words in lines if len(words) == 5)
    return {number for number in numbers if isinstance(number, int)}


def _find_label_files(root: Path, files: Sequence[Path]) -> set[Path]:
    """The .txt files that lie beside an image or in a folder named `labels`, or that start like labels."""
    image_stems = {file.with_suffix("") for file in files if is_image(file)}
    return {
        file
        for file in files
        if file.suffix.lower() == ".txt" and file.name not in _CLASS_FILES
        if not file.name.lower().startswith("readme")
        if file.with_suffix("") in image_stems
        or "labels" in file.parts[len(root.parts) - 2 :]
        or _classes_in(file)
    }


def _match_label_files(images: Collection[Path], texts: Collection[Path]) -> dict[Path, Path]:
    """Each image's label file: beside it, or in `labels` for `images`. It need not exist.

    A misspelled name counts if it fits no other image, and no other file fits this one.
    """
    beside = {image: image.with_suffix(".txt") for image in images}
    expected = {image: (text, _replace_folder(text, "images", "labels")) for image, text in beside.items()}
    misspelled = defaultdict(list)
    for text in sorted({*texts} - {path for paths in expected.values() for path in paths}):
        misspelled[_loose_path(text)].append(text)
    image_counts = Counter(key for paths in expected.values() for key in {*map(_loose_path, paths)})
    text_by_image = {}
    for image, paths in expected.items():
        with_extension = [path.with_name(f"{image.name}.txt") for path in paths]
        loose = [
            misspelled[key][0] for key in map(_loose_path, paths) if image_counts[key] == len(misspelled[key]) == 1
        ]
        text_by_image[image] = next(
            (text for text in (*paths, *with_extension, *loose) if text in texts), paths[1]
        )
    return text_by_image


def _add_pairs(
    annotations: AnnotationSet,
    images: Sequence[tuple[str, Path]],
    text_by_image: Mapping[Path, Path],
    texts: set[Path],
    values: dict[int, int],
) -> None:
    """Add each image to its split. `texts` are all the label files, and `values` is that of `YoloShapes`."""
    strays = [text for text in sorted(texts - {*text_by_image.values()}) if _classes_in(text)]
    stray_by_name = {_loose_path(text).name: text for text in strays}
    # Labels whose images were left out of the export, a whole folder of them, are no other image's.
    used_folders = {text.parent for text in text_by_image.values()}
    any_stray = next(
        (text for text in strays if "labels" not in text.parts or used_folders & {*text.parents}), None
    )

    def make_pair(image: Path, text: Path) -> Pair:
        stray = stray_by_name.get(_loose_path(text).name, any_stray)
        return annotations.make_pair(image, YoloShapes(text, values, stray))

    for split, image in images:
        # Given only a part of the export, leave out the other parts.
        if annotations.root in (*annotations.source.parents, *text_by_image[image].parents):
            annotations.add(split, make_pair(image, text_by_image[image]))
    # A split with no label file at all is unlabelled, and not all background.
    stray_folders = {text.parent for text in strays}
    for split, pairs in list(annotations.splits.items()):
        expected = [text_by_image[pair.image] for pair in pairs]
        if not any(os.path.exists(text) or text.parent in stray_folders for text in expected):
            annotations.unlabelled += [pair.image for pair in annotations.splits.pop(split)]
    for text in sorted(texts - {text_by_image[pair.image] for pair in annotations.pairs}):
        annotations.orphans.append(make_pair(_replace_folder(text, "labels", "images").with_suffix(".jpg"), text))


def _is_written_by_a_tool(class_file: Path, names: list[str]) -> bool:
    """Whether CVAT's obj.data or Label Studio's notes.json, beside the class file, has the same classes."""
    counts, notes = class_file.with_name("obj.data"), class_file.with_name("notes.json")
    with suppress(DataError), parsing(counts, "YOLO's settings"):
        if re.search(rf"^classes *= *{len(names)} *$", read_text(counts), re.M):
            return True
    with suppress(DataError), parsing(notes, "JSON"):
        return [
            checked_name(entry["name"], notes) for entry in json.loads(read_text(notes))["categories"]
        ] == names
    return False


def read(root: Path, files: Sequence[Path]) -> AnnotationSet | None:
    if not ((texts := _find_label_files(root, files)) and (source_and_settings := _find_settings(root, files))):
        return None
    source, settings = source_and_settings
    # A file whose extension was lost or mistyped must not leave its image as background.
    texts |= {
        file for file in files if file.suffix in ("", ".text") and "labels" in file.parts and _classes_in(file)
    }
    if not (settings.get("names") or any(map(_classes_in, texts))):
        return None
    absent: list[str] = []
    with parsing(source, "YOLO's settings"):
        names = _class_names(source, settings)
        value_by_name, values = number_classes(names.values(), source)
        images = list(_listed_images(source, settings, absent))
    present = list(filter(is_image, files))
    images = images or [(split_of(file.parent.relative_to(root)), file) for file in present]
    text_by_image = _match_label_files({*present, *(image for _, image in images)}, texts)
    annotations = AnnotationSet("yolo", root, values, [source])
    value_by_number = {number: value_by_name[name] for number, name in names.items()}
    _add_pairs(annotations, images, text_by_image, texts, value_by_number)

    unused = {Path(pair.masks[0]) for pair in annotations.orphans}
    if absent and (left_out := unused & {*text_by_image.values()}):
        annotations.problems.append(
            f"{source} gives {absent[0]}, which does not exist, while {min(left_out)} is in no split. Correct it."
        )
    # A title in a list of bare names shifts them all, and leaves the last with no label.
    last = max(names)
    has_bare_names = source.name in _CLASS_FILES and isinstance(settings["names"], list)
    may_have_title = has_bare_names and last > 0 and not _is_written_by_a_tool(source, settings["names"])
    if may_have_title and not any(last in _classes_in(text, _MAX_BYTES) for text in texts):
        annotations.problems.append(
            f"No label has the class {last}, which would be {names[last]!r}, so the first line of "
            f"{source}, {names[0]!r}, may be a title. Remove it if so, or write each line as NAME,NUMBER."
        )
    return annotations
