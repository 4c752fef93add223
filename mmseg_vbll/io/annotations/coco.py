"""COCO's JSON: polygons, and run-length encodings such as those of crowds."""

import functools
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.annotations.class_files import parse_value
from mmseg_vbll.io.annotations.drawing import Patch, ShapeAnnotation, Size, check_outlines
from mmseg_vbll.io.annotations.export import AnnotationSet, class_name, image_named, number_classes, split_of
from mmseg_vbll.io.annotations.names import tidy
from mmseg_vbll.io.listing import Pair, PathIndex, is_image, without_extension
from mmseg_vbll.io.text_files import MEBIBYTE, has_json_key, parsing, read_text

_MAX_BYTES = 2048 * MEBIBYTE


def _run_lengths(text: str) -> list[int]:
    """Unpack compressed counts. pycocotools does not check that they fill the image, or show them."""
    runs: list[int] = []
    number = shift = 0
    for digit in (code - 48 for code in text.encode()):
        number, shift = number | (digit & 31) << shift, shift + 5
        if shift > 40:
            raise ValueError("a run-length encoding is damaged")
        if not digit & 32:
            number -= (1 << shift) if digit & 16 else 0
            runs.append(number + (runs[-2] if len(runs) > 2 else 0))
            number = shift = 0
    return runs


def _patch(counts: str | list[Any], size: Size) -> Patch:
    """Decode only the columns that the region touches. pycocotools would decode the whole image."""
    runs = np.array(_run_lengths(counts) if isinstance(counts, str) else counts, float)
    if runs.sum() != size[0] * size[1] or (runs < 0).any() or (runs % 1).any():
        raise ValueError("a run-length encoding does not fill the image")
    # The runs go down the columns, and start outside the region.
    runs, left = runs.astype(int), int(runs[0]) // size[0]
    runs[0] %= size[0]
    runs[-1] %= size[0] if len(runs) % 2 else runs[-1] + 1
    inside = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(-1, size[0]).T
    rows = np.flatnonzero(inside.any(1)) if inside.any() else [0]
    return Patch(int(rows[0]), left, inside[rows[0] : rows[-1] + 1])


@dataclass(frozen=True)
class CocoShapes(ShapeAnnotation):
    """`segmentations` has a mask value and COCO's `segmentation` for each annotation."""

    image: str
    size: tuple[Any, Any]
    segmentations: list[tuple[int, Any]] = field(repr=False, compare=False)

    def __str__(self) -> str:
        return f"{self.image} in {self.path}"

    def read_bytes(self) -> bytes:
        plain = [(v, [p.tolist() for p in s] if isinstance(s, list) else s) for v, s in self.segmentations]
        return json.dumps([self.size, plain]).encode()

    def shapes(self, size: Size) -> Iterator[tuple[int, Patch]]:
        self.check_size(self.size, size)
        parts = (part for _, found in self.segmentations if isinstance(found, list) for part in found)
        check_outlines((part.reshape(-1, 2) for part in parts), size)
        for value, found in self.segmentations:
            if not found:
                raise DataError(f"{self} has a box with no outline. Draw its polygon, or export segmentations.")
            if not isinstance(found, list):
                self.check_size(found["size"], size)
                yield value, _patch(found["counts"], size)
            # Two points enclose nothing, and pycocotools would take them for a box.
            elif outlines := [part.ravel().tolist() for part in found if part.size > 4]:
                encoded = coco_mask.merge(coco_mask.frPyObjects(outlines, *size))
                yield value, _patch(encoded["counts"].decode(), size)


def _id(given: object) -> str:
    """Converters write one id as 7, 7.0 or "7"."""
    return str(given).strip().removesuffix(".0")


def _compact(entry: dict[str, Any]) -> Any:
    """Shrink each annotation as it is parsed. As Python floats, its polygons would take four times the memory."""
    if "image_id" not in entry or "category_id" not in entry:
        return entry
    found = entry.get("segmentation")
    if found and isinstance(found, list):
        # Some converters leave out the outer list of a single polygon, and may write its points as pairs.
        single = all(not isinstance(part, list) or len(part) == 2 for part in found)
        found = [np.array(part, float) for part in ([found] if single else found) if part]
    return _id(entry["image_id"]), _id(entry["category_id"]), found


@functools.lru_cache(4)
def _parse(path: Path, stamp: tuple[int, int]) -> Any:
    """Cached until the file's `stamp` changes, since each split's dataset reads the export."""
    return json.loads(read_text(path, _MAX_BYTES), object_hook=_compact)


def _categories(path: Path, content: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    if not all(isinstance(entry, tuple) for entry in content["annotations"]):
        raise ValueError("an annotation lacks image_id or category_id, as panoptic ones and captions do")
    categories = {_id(own["id"]): own | dict(name=class_name(own["name"], path)) for own in content["categories"]}
    used = {category for _, category, _ in content["annotations"]}
    if stray := used - categories.keys():
        raise ValueError(f"annotations have the category_id {stray.pop()}, which is not among the categories")
    if len(categories) < len(content["categories"]):
        raise ValueError("two categories have one id")
    # Roboflow adds a parent of all categories, with no annotations.
    parents = {tidy(str(entry.get("supercategory"))) for entry in categories.values()}
    return {
        key: entry
        for key, entry in categories.items()
        if key in used or not (entry["name"] in parents and entry.get("supercategory") == "none")
    }


def _drawings(path: Path, content: Mapping[str, Any], values: Mapping[Any, int]) -> Iterator[CocoShapes]:
    by_image = defaultdict(list)
    for image, category, segmentation in content["annotations"]:
        by_image[image].append((values[category], segmentation))
    ids = {_id(entry["id"]) for entry in content["images"]}
    if len(ids) < len(content["images"]):
        raise ValueError("two images have one id")
    if stray := by_image.keys() - ids:
        raise ValueError(f"annotations have the image_id {stray.pop()}, which is not among the images")
    for entry in content["images"]:
        if not (isinstance(name := entry["file_name"], str) and name.strip()):
            raise ValueError(f"the image with the id {entry['id']} has no file_name")
        size = entry.get("height"), entry.get("width")
        yield CocoShapes(path, name.strip().replace("\\", "/"), size, by_image[_id(entry["id"])])


def _image_of(drawing: CocoShapes, index: PathIndex, root: Path, split: str) -> Path:
    """Tools disagree on what `file_name` is relative to, so it is looked up by its end."""
    found = index.find(drawing.image)
    if named := image_named(drawing.path.parent / drawing.image, found):
        return named
    for is_likely in (
        lambda image: image.suffix == Path(drawing.image).suffix,
        lambda image: image == root / "images" / drawing.path.stem.removeprefix("instances_") / drawing.image,
        lambda image: image == root / "JPEGImages" / drawing.image,
        lambda image: split_of(image.parent.relative_to(root)) == split,
        lambda image: drawing.path.parent in image.parents,
    ):
        found = found if len(found) < 2 else list(filter(is_likely, found)) or found
    if len(found) > 1:
        raise DataError(f"{drawing} could be {found[0]} or {found[1]}. Give `file_name` its folder, or move one.")
    return found[0] if found else drawing.path.parent / drawing.image


def _contents(root: Path, files: Sequence[Path]) -> dict[Path, Any]:
    paths = [
        file
        for file in files
        if file.suffix.lower() == ".json"
        and len(file.relative_to(root).parts) < 4
        and (
            re.search("^instances|coco.json$", file.name)
            or has_json_key(file, "annotations", "categories", "file_name")
        )
    ]
    # COCO's own download also has captions and keypoints.
    paths = [path for path in paths if path.name.startswith("instances")] or paths
    contents = {}
    for path in sorted(paths, key=lambda path: split_of(path.relative_to(root)) != "train"):
        with parsing(path, "COCO"):
            content = _parse(path, (path.stat().st_size, path.stat().st_mtime_ns))
        if isinstance(content, dict) and {"images", "annotations"} <= content.keys():
            contents[path] = content
    return contents


def read(root: Path, files: Sequence[Path]) -> AnnotationSet | None:
    if not (contents := _contents(root, files)):
        return None
    categories = {}
    for path, content in contents.items():
        with parsing(path, "COCO"):
            categories[path] = _categories(path, content)
    entries = [entry for own in categories.values() for entry in own.values()]
    drawn, values = number_classes((entry["name"] for entry in entries), next(iter(contents)))
    export = AnnotationSet("coco", root, values, list(contents))
    colours = {entry["name"]: parse_value(str(entry.get("color"))) for entry in entries}
    export.colours = {name: colour for name, colour in colours.items() if isinstance(colour, tuple)}

    images = list(filter(is_image, files))
    index = PathIndex(images)
    seen: dict[tuple[str, Path], ShapeAnnotation] = {}
    for path, content in contents.items():
        split = split_of(path.relative_to(root))
        with parsing(path, "COCO"):
            for drawing in _drawings(
                path, content, {key: drawn[c["name"]] for key, c in categories[path].items()}
            ):
                image = _image_of(drawing, index, root, split)
                if (other := seen.setdefault((split, image), drawing)) is not drawing:
                    raise DataError(
                        f"{other} is also {drawing}. List it once, or give one file in place of the folder."
                    )
                name = without_extension(Path(os.path.relpath(image, root)).as_posix())
                export.add(split, Pair(name, image, (drawing,)))
                export.stated_names[image] = without_extension(drawing.image)
    export.unlabelled = sorted({*images} - {image for _, image in seen})
    return export
