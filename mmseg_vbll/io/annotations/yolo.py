"""YOLO segmentation: a text file for each image, with a class and a polygon on each line."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import cv2
import numpy as np
import yaml

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.annotations.class_files import parse_value, read_class_file
from mmseg_vbll.io.annotations.drawing import VOID, Patch, ShapeAnnotation, Size, box_around, check_outlines
from mmseg_vbll.io.annotations.export import AnnotationSet, class_name, number_classes, split_of
from mmseg_vbll.io.listing import Pair, is_image, list_images, without_extension
from mmseg_vbll.io.text_files import MEBIBYTE, parsing, read_text

_MAX_BYTES = 64 * MEBIBYTE
_CLASS_FILES = ("classes.txt", "obj.names")


class _Loader(yaml.SafeLoader):
    """Leaves every word but null as it is written. YAML would read the names `no` and `010` as False and 8."""

    yaml_implicit_resolvers: ClassVar = {
        letter: [(tag, pattern) for tag, pattern in own if tag.endswith((":null", ":merge"))]
        for letter, own in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def _patch(shares: np.ndarray, size: Size) -> Patch:
    """Drawn as Ultralytics does: each point is the pixel that it falls in, and the outline is included."""
    # The margin undoes rounding in the file, where pixel 10 of 48 is 0.208333, or 9.99998.
    points = ((shares + 1e-5) * size[::-1]).astype(np.int32)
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
        for place, line in enumerate(lines, 1):
            if not (numbers := np.array(line.split(), float)).size:
                continue
            if len(numbers) == 5:
                raise DataError(f"{self} has a box on line {place}. Draw its polygon, or export segmentations.")
            if len(numbers) < 7 or len(numbers) % 2 == 0:
                raise ValueError(f"line {place} is not a class and three or more pairs of x and y")
            if numbers[0] not in self.values:
                raise ValueError(f"line {place} has the class {numbers[0]:g}, which is not among the names")
            if not np.abs(numbers[1:] - 0.5).max() <= 1:
                raise ValueError(f"the coordinates on line {place} do not run from 0 to 1")
            yield self.values[numbers[0]], _patch(numbers[1:].reshape(-1, 2), size)


def _settings(root: Path, files: Sequence[Path]) -> tuple[Path, dict[str, Any]] | None:
    """Find data.yaml or a class file. `root` may be a split's folder, or its labels, within the export."""
    above = [file for folder in root.parents[:2] for file in sorted(folder.glob("data*.y*ml"))]
    above += [root.parent / name for name in _CLASS_FILES]
    unnamed = None
    for candidates in ([file for file in files if file.parent == root], above, files):
        found = {}
        for path in (file for file in candidates if file.suffix in (".yaml", ".yml") and file.is_file()):
            with parsing(path, "YOLO's settings"):
                settings = yaml.load(read_text(path), _Loader)
            if isinstance(settings, dict) and settings.get("names"):
                found[path] = settings
            elif isinstance(settings, dict) and settings.keys() & {"nc", "names", "train"}:
                unnamed = unnamed or (path, settings)
        if len(found) > 1:
            raise DataError(f"{' and '.join(map(str, found))} each name classes. Give one in place of the folder.")
        if found:
            return found.popitem()
        for path in (file for file in candidates if file.name in _CLASS_FILES and file.is_file()):
            listed = read_class_file(path)
            names = list(listed) if None in listed.values() else {value: name for name, value in listed.items()}
            source, settings = unnamed or (path, {})
            return source, settings | dict(names=names)
    return unnamed


def _whole(text: object, what: str) -> int:
    if not isinstance(number := parse_value(str(text)) if isinstance(text, str | int) else None, int):
        raise ValueError(f"{what} is not a whole number")
    return number


def _names(source: Path, settings: dict[str, Any]) -> dict[int, str]:
    if "kpt_shape" in settings:
        raise DataError(f"{source} is for keypoints. Export the data for segmentation.")
    count = None if settings.get("nc") is None else _whole(settings["nc"], "nc")
    names = settings.get("names") or [f"class_{number}" for number in range(count or 0)[: VOID + 1]]
    if not (names and isinstance(names, list | dict)):
        raise ValueError("it needs `names`, as a list such as [crop, weed], or their number as `nc`")
    if settings.get("names") and count not in (None, len(names)):
        raise ValueError(f"nc is {count}, but there are {len(names)} names")
    entries = enumerate(names) if isinstance(names, list) else names.items()
    return dict(sorted((_whole(key, "a key of `names`"), class_name(name, source)) for key, name in entries))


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
            if (place := _locate(entry, folders)) is None:
                absent.append(f"{entry} for {split}")
            elif place.is_dir():
                yield from ((split, image) for image in list_images(place)[0])
            else:
                for line in filter(str.strip, read_text(place, _MAX_BYTES).splitlines()):
                    yield split, _locate(line, [place.parent, *folders]) or place.parent / line.strip()


def _swapped(path: Path, old: str, new: str) -> Path:
    """Replace the last folder named `old`."""
    parts = list(path.parts)
    if old in parts[:-1]:
        parts[len(parts) - 1 - parts[::-1].index(old)] = new
    return Path(*parts)


def _loosely(text: Path) -> Path:
    """A label file's path without its case, stray spaces and extensions, as in `A .jpg.TXT`."""
    stem = without_extension(text.name.casefold().removesuffix(".txt").removesuffix(".txt"))
    return Path(unicodedata.normalize("NFC", str(text.parent).casefold()), f"{stem.strip()}.txt")


def _classes_in(text: Path, limit: int = -1) -> set[int]:
    """The classes in a file, or in its first `limit` bytes. There are none in text of another kind."""
    with parsing(text, "shapes"), text.open(encoding="utf-8-sig", errors="replace") as file:
        lines = [line.split(maxsplit=4) for line in file.read(limit).replace("\0", "").splitlines()]
    numbers = (parse_value(words[0].lstrip("\ufffd")) for words in lines if len(words) == 5)
    return {number for number in numbers if isinstance(number, int)}


def _label_files(images: Collection[Path], texts: Collection[Path]) -> dict[Path, Path]:
    """Each image's file of labels: beside it, or in `labels` for `images`. It need not exist."""
    beside = {image: image.with_suffix(".txt") for image in images}
    places = {image: (text, _swapped(text, "images", "labels")) for image, text in beside.items()}
    exact, left = {place for own in places.values() for place in own}, defaultdict(list)
    for text in sorted({*texts} - exact):
        left[_loosely(text)].append(text)
    wanted = Counter(key for own in places.values() for key in {*map(_loosely, own)})
    found = {}
    for image, own in places.items():
        named = [place.with_name(f"{image.name}.txt") for place in own]
        alike = [left[key][0] for key in map(_loosely, own) if wanted[key] == len(left[key]) == 1]
        found[image] = next((text for text in (*own, *named, *alike) if text in texts), own[1])
    return found


def read(root: Path, files: Sequence[Path]) -> AnnotationSet | None:
    stems = {file.with_suffix("") for file in files if is_image(file)}
    texts = {file for file in files if file.suffix.lower() == ".txt" and file.name not in _CLASS_FILES}
    texts = {
        file
        for file in texts
        if not file.name.lower().startswith("readme")
        if file.with_suffix("") in stems or "labels" in file.parts[len(root.parts) - 2 :] or _classes_in(file, 256)
    }
    if not texts or not (found := _settings(root, files)):
        return None
    source, settings = found
    # A file whose extension was lost or mistyped must not leave its image as background.
    texts |= {f for f in files if f.suffix in ("", ".text") and "labels" in f.parts and _classes_in(f, 256)}
    if not (settings.get("names") or any(_classes_in(text, 256) for text in texts)):
        return None
    absent: list[str] = []
    with parsing(source, "YOLO's settings"):
        names = _names(source, settings)
        drawn, values = number_classes(names.values(), source)
        images = list(_listed_images(source, settings, absent))
    export, numbers = (
        AnnotationSet("yolo", root, values, [source]),
        {key: drawn[name] for key, name in names.items()},
    )
    present = [file for file in files if is_image(file)]
    images = images or [(split_of(file.parent.relative_to(root)), file) for file in present]
    text_of = _label_files({*present, *(image for _, image in images)}, texts)
    strays = [text for text in sorted(texts - {*text_of.values()}) if _classes_in(text, 256)]
    namesakes = {_loosely(text).name: text for text in strays}
    # Labels whose images were left out of the export, a whole folder of them, are no other image's.
    used = {text.parent for text in text_of.values()}
    stray = next((text for text in strays if "labels" not in text.parts or used & {*text.parents}), None)

    def pair(image: Path, text: Path) -> Pair:
        name = without_extension(Path(os.path.relpath(image, root)).as_posix())
        return Pair(name, image, (YoloShapes(text, numbers, namesakes.get(_loosely(text).name, stray)),))

    for split, image in images:
        # Given only a part of the export, leave out the other parts.
        if root in source.parents or root in text_of[image].parents:
            export.add(split, pair(image, text_of[image]))
    for split, pairs in list(export.splits.items()):
        wanted = {text_of[own.image] for own in pairs}
        if not (any(map(os.path.exists, wanted)) or {p.parent for p in wanted} & {p.parent for p in strays}):
            export.unlabelled += [own.image for own in export.splits.pop(split)]
    unused = sorted(texts - {text_of[own.image] for own in export.pairs})
    export.orphans = [pair(_swapped(text, "labels", "images").with_suffix(".jpg"), text) for text in unused]
    if absent and (left_out := sorted({*unused} & {*text_of.values()})):
        export.problems.append(
            f"{source} gives {absent[0]}, which does not exist, while {left_out[0]} is in no split. Correct it."
        )
    # A title in a list of bare names shifts them all, and leaves the last with no label.
    bare = source.name in _CLASS_FILES and isinstance(settings["names"], list)
    if bare and not any(max(names) in _classes_in(text, _MAX_BYTES) for text in texts):
        export.problems.append(
            f"No label has the class {max(names)}, which would be {names[max(names)]!r}, so the first line of "
            f"{source}, {names[0]!r}, may be a title. Remove it if so, or write each line as NAME,NUMBER."
        )
    return export
