"""Read and write COCO's JSON: polygons, and run-length encodings such as those of crowds."""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from pycocotools import mask as coco_mask
from skimage import measure

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.annotations.annotation_set import AnnotationSet, number_classes, resolve_image, split_of
from mmseg_vbll.io.annotations.class_names import checked_name, tidy_name
from mmseg_vbll.io.annotations.drafts import Draft, ImageCopies, Legend
from mmseg_vbll.io.annotations.outlines import joined, object_patches, simplified
from mmseg_vbll.io.annotations.shapes import Patch, ShapeAnnotation, Size, check_outlines
from mmseg_vbll.io.atomic import write_text
from mmseg_vbll.io.listing import PathIndex, is_image, without_extension
from mmseg_vbll.io.mask_values import parse_value
from mmseg_vbll.io.text_files import MEBIBYTE, has_json_key, parsing, read_text

_MAX_BYTES = 2048 * MEBIBYTE
_MOST_RINGS = 8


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


def _decode_runs(counts: str | list[Any], size: Size) -> Patch:
    """Decode only the columns that the region touches. pycocotools would decode the whole image."""
    runs = np.array(_run_lengths(counts) if isinstance(counts, str) else counts, float)
    if runs.sum() != size[0] * size[1] or (runs < 0).any() or (runs % 1).any():
        raise ValueError("a run-length encoding does not fill the image")
    # The runs go down the columns, and start outside the region.
    runs, left = runs.astype(int), int(runs[0]) // size[0]
    # Drop the empty columns before and after it.
    runs[0] %= size[0]
    if len(runs) % 2:
        runs[-1] %= size[0]
    inside = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(-1, size[0]).T
    rows = np.flatnonzero(inside.any(1)) if inside.any() else [0]
    return Patch(int(rows[0]), left, inside[rows[0] : rows[-1] + 1])


@dataclass(frozen=True)
class CocoShapes(ShapeAnnotation):
    """One image's `file_name`, its stated size, and the mask value and `segmentation` of each annotation."""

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
        polygons = (segmentation for _, segmentation in self.segmentations if isinstance(segmentation, list))
        check_outlines((part.reshape(-1, 2) for parts in polygons for part in parts), size)
        for value, segmentation in self.segmentations:
            if not segmentation:
                raise DataError(f"{self} has a box with no outline. Draw its polygon, or export segmentations.")
            if not isinstance(segmentation, list):
                self.check_size(segmentation["size"], size)
                yield value, _decode_runs(segmentation["counts"], size)
            # Two points enclose nothing, and pycocotools would take them for a box.
            elif outlines := [part.ravel().tolist() for part in segmentation if part.size > 4]:
                encoded = coco_mask.merge(coco_mask.frPyObjects(outlines, *size))
                yield value, _decode_runs(encoded["counts"].decode(), size)


def _id(given: object) -> str:
    """Converters write one id as 7, 7.0 or "7"."""
    return str(given).strip().removesuffix(".0")


def _compact(entry: dict[str, Any]) -> Any:
    """Shrink each annotation as it is parsed. As Python floats, its polygons would take four times the memory."""
    if "image_id" not in entry or "category_id" not in entry:
        return entry
    segmentation = entry.get("segmentation")
    if segmentation and isinstance(segmentation, list):
        # Some converters leave out the outer list of a single polygon, and may write its points as pairs.
        single = all(not isinstance(part, list) or len(part) == 2 for part in segmentation)
        segmentation = [np.array(part, float) for part in ([segmentation] if single else segmentation) if part]
    return _id(entry["image_id"]), _id(entry["category_id"]), segmentation


@functools.lru_cache(4)
def _parse(path: Path, stamp: tuple[int, int]) -> Any:
    """Cached until the file's `stamp` changes, since each split's dataset reads the export."""
    return json.loads(read_text(path, _MAX_BYTES), object_hook=_compact)


def _categories(path: Path, content: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The file's categories, by id."""
    if not all(isinstance(entry, tuple) for entry in content["annotations"]):
        raise ValueError("an annotation lacks image_id or category_id, as panoptic ones and captions do")
    categories = {
        _id(entry["id"]): entry | dict(name=checked_name(entry["name"], path)) for entry in content["categories"]
    }
    used = {category for _, category, _ in content["annotations"]}
    if stray := used - categories.keys():
        raise ValueError(f"annotations have the category_id {stray.pop()}, which is not among the categories")
    if len(categories) < len(content["categories"]):
        raise ValueError("two categories have one id")
    # Roboflow adds a parent of all categories, with no annotations.
    parents = {tidy_name(str(entry.get("supercategory"))) for entry in categories.values()}
    return {
        key: entry
        for key, entry in categories.items()
        if key in used or not (entry["name"] in parents and entry.get("supercategory") == "none")
    }


def _shapes_by_image(path: Path, content: Mapping[str, Any], values: Mapping[Any, int]) -> Iterator[CocoShapes]:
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


def _find_image(shapes: CocoShapes, index: PathIndex, root: Path, split: str) -> Path:
    """Tools disagree on what `file_name` is relative to, so it is looked up by its end."""
    matches = index.find(shapes.image)
    if exact := resolve_image(shapes.path.parent / shapes.image, matches):
        return exact
    for is_likely in (
        lambda image: image.suffix == Path(shapes.image).suffix,
        lambda image: image == root / "images" / shapes.path.stem.removeprefix("instances_") / shapes.image,
        lambda image: image == root / "JPEGImages" / shapes.image,
        lambda image: split_of(image.parent.relative_to(root)) == split,
        lambda image: shapes.path.parent in image.parents,
    ):
        if len(matches) > 1:
            matches = list(filter(is_likely, matches)) or matches
    if len(matches) > 1:
        raise DataError(
            f"{shapes} could be {matches[0]} or {matches[1]}. Give `file_name` its folder, or move one."
        )
    return matches[0] if matches else shapes.path.parent / shapes.image


def _parse_files(root: Path, files: Sequence[Path]) -> dict[Path, Any]:
    """The content of each file that is COCO's, those of the training split first."""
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
    if not (contents := _parse_files(root, files)):
        return None
    categories = {}
    for path, content in contents.items():
        with parsing(path, "COCO"):
            categories[path] = _categories(path, content)
    entries = [entry for by_id in categories.values() for entry in by_id.values()]
    value_by_name, values = number_classes((entry["name"] for entry in entries), next(iter(contents)))
    annotations = AnnotationSet("coco", root, values, list(contents))
    colours = {entry["name"]: parse_value(str(entry.get("color"))) for entry in entries}
    annotations.colours = {name: colour for name, colour in colours.items() if isinstance(colour, tuple)}

    images = list(filter(is_image, files))
    index = PathIndex(images)
    seen: dict[tuple[str, Path], ShapeAnnotation] = {}
    for path, content in contents.items():
        split = split_of(path.relative_to(root))
        value_by_id = {key: value_by_name[entry["name"]] for key, entry in categories[path].items()}
        with parsing(path, "COCO"):
            for shapes in _shapes_by_image(path, content, value_by_id):
                image = _find_image(shapes, index, root, split)
                if (other := seen.setdefault((split, image), shapes)) is not shapes:
                    raise DataError(
                        f"{other} is also {shapes}. List it once, or give one file in place of the folder."
                    )
                annotations.add(split, annotations.make_pair(image, shapes))
                annotations.stated_names[image] = without_extension(shapes.image)
    annotations.unlabelled = sorted({*images} - {image for _, image in seen})
    return annotations


def _encode_region(region: np.ndarray) -> dict[str, Any]:
    """An annotation's fields for H×W booleans in Fortran order."""
    encoded = coco_mask.encode(region.view(np.uint8))
    return dict(
        segmentation=dict(size=encoded["size"], counts=encoded["counts"].decode()),
        area=int(coco_mask.area(encoded)),
        bbox=coco_mask.toBbox(encoded).tolist(),
        # Tools keep a crowd as a mask. They would turn anything else into polygons, which have no holes.
        iscrowd=1,
    )


def _draw_rings(rings: Sequence[np.ndarray], size: Sequence[int]) -> np.ndarray:
    return coco_mask.decode(coco_mask.frPyObjects([joined(rings).ravel().tolist()], *size))[..., 0].copy()


def _encode_object(patch: Patch, numbers: np.ndarray) -> dict[str, Any]:
    """An annotation's fields for one of the H×W `numbers`: a simple polygon or, with many holes, a mask."""
    top, left, inside = patch
    rings = [ring[:-1, ::-1] + 0.5 for ring in measure.find_contours(inside, 0.5, fully_connected="high")]
    if len(rings) > _MOST_RINGS:
        return _encode_region(np.asfortranarray(numbers == numbers[patch.first_pixel()]))
    rings = simplified(rings, functools.partial(_draw_rings, size=inside.shape), pixels := int(inside.sum()))
    x, y, width, height = cv2.boundingRect(inside.view(np.uint8))
    polygon = (joined(rings) + np.array([left, top])).ravel().tolist()
    return dict(segmentation=[polygon], area=pixels, bbox=[left + x, top + y, width, height], iscrowd=0)


def write(folder: Path, drafts: Iterable[Draft], legend: Legend, copies: ImageCopies) -> None:
    """In the layout that CVAT imports, with a polygon for each object, and a run-length encoding for the rest."""
    ids = {label: number for number, label in enumerate(legend.entries, 1)}
    categories = [
        dict(id=ids[label], name=name, supercategory="", color=f"#{bytes(colour).hex()}")
        for label, (name, colour) in legend.entries.items()
    ]
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id, draft in enumerate(drafts, 1):
        name, suffix = copies.write(draft, folder / "images/default")
        labels, objects = np.asfortranarray(draft.labels), draft.object_numbers()
        images.append(dict(id=image_id, file_name=name + suffix, height=labels.shape[0], width=labels.shape[1]))
        rest = np.asfortranarray(objects == 0)
        classes = [label for label in np.unique(labels[rest]).tolist() if label != legend.background]
        regions = [(label, _encode_region((labels == label) & rest)) for label in classes]
        regions += [
            (labels[patch.first_pixel()], _encode_object(patch, objects)) for patch in object_patches(objects)
        ]
        for label, fields in regions:
            annotations.append(dict(id=len(annotations) + 1, image_id=image_id, category_id=ids[label]) | fields)
    content = dict(info={}, licenses=[], categories=categories, images=images, annotations=annotations)
    write_text(folder / "annotations/instances_default.json", json.dumps(content))
