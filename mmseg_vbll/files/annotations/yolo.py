"""YOLO segmentation: a text file for each image, with a class and a polygon on each line."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from mmseg_vbll.errors import DataError
from mmseg_vbll.files.annotations.class_files import read_class_file
from mmseg_vbll.files.annotations.drawing import Drawing, Region, Size, polygon_region
from mmseg_vbll.files.annotations.export import Export, number_classes, split_of
from mmseg_vbll.files.annotations.text import MEBIBYTE, parsing, read_text
from mmseg_vbll.files.listing import Pair, is_image, list_images, without_extension

_MAX_BYTES = 64 * MEBIBYTE
_CLASS_FILES = ("classes.txt", "obj.names")


@dataclass(frozen=True)
class YoloDrawing(Drawing):
    """`values` has the mask value of each class number. An absent or empty file is all background."""

    values: dict[int, int] = field(compare=False)

    def read_bytes(self) -> bytes:
        return super().read_bytes() if os.path.lexists(self.path) else b""

    def shapes(self, size: Size) -> Iterator[tuple[int, Region]]:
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
            if np.abs(numbers[1:] - 0.5).max() > 1:
                raise ValueError(f"the coordinates on line {place} do not run from 0 to 1")
            yield self.values[numbers[0]], polygon_region([numbers[1:].reshape(-1, 2) * size[::-1]], size)


def _settings(root: Path, files: Sequence[Path]) -> tuple[Path, dict[str, Any]] | None:
    """Find data.yaml or a class file. `root` may be a split's folder, or its labels, within the export."""
    above = [file for folder in root.parents[:2] for file in sorted(folder.glob("data*.y*ml"))]
    above += [root.parent / name for name in _CLASS_FILES]
    for candidates in ([file for file in files if file.parent == root], above, files):
        found = {}
        for path in (file for file in candidates if file.suffix in (".yaml", ".yml")):
            with parsing(path, "YOLO's settings"):
                settings = yaml.safe_load(read_text(path))
            if isinstance(settings, dict) and "names" in settings:
                found[path] = settings
        if len(found) > 1:
            raise DataError(f"{' and '.join(map(str, found))} each name classes. Give one in place of the folder.")
        if found:
            return found.popitem()
        for path in (file for file in candidates if file.name in _CLASS_FILES and file.is_file()):
            listed = read_class_file(path)
            numbers = [place if value is None else value for place, value in enumerate(listed.values())]
            return path, dict(names=dict(zip(numbers, listed, strict=True)))
    return None


def _names(source: Path, settings: dict[str, Any]) -> dict[int, str]:
    if "kpt_shape" in settings:
        raise DataError(f"{source} is for keypoints. Export the data for segmentation.")
    names = settings["names"]
    names = dict(enumerate(names)) if isinstance(names, list) else {int(k): name for k, name in names.items()}
    if not all(isinstance(name, str | int | float) for name in names.values()):
        raise ValueError("`names` is not a list of names")
    if settings.get("nc", len(names)) != len(names):
        raise ValueError(f"nc is not {len(names)}, the number of names")
    return {number: str(names[number]).strip() for number in sorted(names)}


def _locate(entry: str, folders: Sequence[Path]) -> Path | None:
    """Paths are often those of another machine, or start with a `..` too many, so their ends are tried too."""
    parts = Path(entry.strip().replace("\\", "/")).parts
    tails = (Path(*parts[start:]) for start in range(max(len(parts) - 1, 1)))
    options = [folder / tail for tail in tails for folder in folders]
    # A copy of the export must be read in place of the original that its paths name.
    options.sort(key=lambda path: folders[0] not in Path(os.path.normpath(path)).parents)
    return next((Path(os.path.normpath(path)) for path in options if path.exists()), None)


def _listed_images(source: Path, settings: dict[str, Any], export: Export) -> Iterator[tuple[str, Path]]:
    folders = [source.parent, source.parent / (settings.get("path") or "")]
    for split in ("train", "val", "test"):
        entries = settings.get(split) or []
        for entry in [entries] if isinstance(entries, str) else entries:
            if (place := _locate(entry, folders)) is None:
                export.warnings.append(f"{source} gives {entry} for {split}, which does not exist.")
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


def read(root: Path, files: Sequence[Path]) -> Export | None:
    stems = {file.with_suffix("") for file in files if is_image(file)}
    texts = {
        file
        for file in files
        if file.suffix == ".txt" and file.name not in _CLASS_FILES and not file.name.lower().startswith("readme")
        if file.with_suffix("") in stems or "labels" in file.parts[len(root.parts) - 2 :]
    }
    if not texts or not (found := _settings(root, files)):
        return None
    source, settings = found
    with parsing(source, "YOLO's settings"):
        names = _names(source, settings)
        drawn, values = number_classes(names.values(), source)
        export = Export("yolo", root, values, [source])
        images = list(_listed_images(source, settings, export))
    images = images or [(split_of(file.parent.relative_to(root)), file) for file in files if is_image(file)]

    def pair(image: Path, text: Path) -> Pair:
        name = without_extension(Path(os.path.relpath(image, root)).as_posix())
        return Pair(name, image, (YoloDrawing(text, numbers),))

    numbers, used = {number: drawn[name] for number, name in names.items()}, set()
    # Given only a part of the export, leave out the other parts.
    part = None if root in source.parents else root
    for split, image in images:
        beside = image.with_suffix(".txt")
        text = beside if beside in texts else _swapped(beside, "images", "labels")
        if part is None or part in text.parents:
            export.add(split, pair(image, text))
            used.add(text)
    export.orphans = [
        pair(_swapped(text, "labels", "images").with_suffix(".jpg"), text) for text in sorted(texts - used)
    ]
    for split, pairs in list(export.splits.items()):
        if not any(map(os.path.exists, (own.masks[0] for own in pairs))):
            export.unlabelled += [own.image for own in export.splits.pop(split)]
    return export
