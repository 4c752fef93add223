"""Read and write labelme's JSON, which has a file for each image."""

import base64
import functools
import io
import json
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.annotations.annotation_set import AnnotationSet, number_classes, resolve_image, split_of
from mmseg_vbll.io.annotations.class_names import (
    BACKGROUND,
    IGNORED,
    checked_name,
    name_key,
    read_class_file,
    tidy_name,
)
from mmseg_vbll.io.annotations.drafts import Draft, ImageCopies, Legend
from mmseg_vbll.io.annotations.outlines import object_patches, simplified
from mmseg_vbll.io.annotations.shapes import Patch, ShapeAnnotation, Size, box_around, check_outlines
from mmseg_vbll.io.atomic import write_text
from mmseg_vbll.io.listing import PathIndex, is_image
from mmseg_vbll.io.mask_values import count_values
from mmseg_vbll.io.text_files import MEBIBYTE, has_json_key, parsing, read_text

# A file may hold a copy of its image.
_MAX_BYTES = 256 * MEBIBYTE
# The width that labelme's own converters give to lines and points.
_STROKE = 10
_STROKE_KINDS = ("point", "line", "linestrip")
# The version of labelme whose files ours are like.
_VERSION = "5.0.0"
_LABELME_BACKGROUND = "_background_"


def _rasterise(shape: Mapping[str, Any], corners: np.ndarray, canvas: Image.Image, thin: bool) -> Patch:
    """Drawn with Pillow, as labelme does, so that a shape includes its outline. `canvas` is left blank.

    `thin` points and lines label only the pixels that they lie on.
    """
    kind, size = shape.get("shape_type") or "polygon", (canvas.height, canvas.width)
    points, pen = [(x, y) for x, y in corners.tolist()], ImageDraw.Draw(canvas)
    if kind in ("polygon", "oriented_rectangle"):
        pen.polygon(points, fill=1, outline=1)
    elif kind == "rectangle":
        pen.rectangle([*corners.min(0), *corners.max(0)], fill=1)
    elif thin and kind in _STROKE_KINDS:
        pen.line([*points, points[-1]], fill=1)
    elif kind in ("circle", "point"):
        radius = math.dist(*points) if kind == "circle" else _STROKE / 2
        if radius > 4 * max(size):
            raise ValueError("a circle is far larger than the image")
        corners = corners[0] + [[-radius], [radius]]
        pen.ellipse(corners.ravel().tolist(), fill=1, outline=1)
    elif kind in ("line", "linestrip"):
        pen.line(points, fill=1, width=_STROKE)
    elif kind == "mask":
        with Image.open(io.BytesIO(base64.b64decode(shape["mask"]))) as patch:
            if patch.width * patch.height > 4 * canvas.width * canvas.height:
                raise ValueError(f"a mask of {patch.width}×{patch.height} is far larger than the image")
            corners = corners[0] + [(0, 0), patch.size]
            canvas.paste(patch.convert("L").point(lambda value: value > 0), (int(points[0][0]), int(points[0][1])))
    else:
        raise ValueError(f"the shape_type {kind!r} has no area")
    left, top, right, bottom = box_around(corners, size, _STROKE)
    inside = np.asarray(canvas.crop((left, top, right, bottom))).view(bool)
    canvas.paste(0, (left, top, right, bottom))
    return Patch(top, left, inside)


def _load(path: Path) -> Any:
    return json.loads(read_text(path, _MAX_BYTES))


@dataclass(frozen=True)
class LabelmeShapes(ShapeAnnotation):
    """`values` has the mask value of each label, in each spelling that is in use."""

    values: dict[str, int] = field(compare=False)

    def shapes(self, size: Size) -> Iterator[tuple[int, Patch]]:
        content, canvas = _load(self.path), Image.new("L", size[::-1])
        self.check_size((content.get("imageHeight"), content.get("imageWidth")), size)
        outlines = [np.array(shape["points"], float).reshape(-1, 2) for shape in content["shapes"]]
        check_outlines(outlines, size)
        for shape, corners in zip(content["shapes"], outlines, strict=True):
            if (name := checked_name(shape["label"], self)) not in self.values:
                raise DataError(f"{self} has the label {name!r}, which labels.txt lacks. Correct either.")
            yield self.values[name], _rasterise(shape, corners, canvas, thin=self.partial)


def _find_image(path: Path, stated: str, index: PathIndex) -> Path:
    """`imagePath` goes stale when files are moved or renamed, so a file of the same name beside it comes first."""
    named = Path(os.path.normpath(path.parent / stated))
    namesakes = index.find(path.with_suffix("").as_posix())
    beside = [image for image in namesakes if image.parent == path.parent]
    if named in beside:
        return named
    if not beside and (image := resolve_image(named, index.find(stated))):
        return image
    matches = beside or namesakes or index.find(stated)
    return matches[0] if len(matches) == 1 else named


def _listed_labels(path: Path) -> list[str]:
    """A file in labelme's own form has a name on each line, even one with commas or numbers."""
    with parsing(path, "a list of classes"):
        lines = [checked_name(line, path) for line in read_text(path).splitlines() if tidy_name(line)]
    return lines if lines[:1] == [IGNORED] else list(read_class_file(path))


def read(root: Path, files: Sequence[Path]) -> AnnotationSet | None:
    candidates = [file for file in files if file.suffix.lower() == ".json"]
    paths = {path for path in candidates if has_json_key(path, "shapes", "imageData")}
    if not paths:
        return None
    images = list(filter(is_image, files))
    index = PathIndex(images)
    # An empty or garbled file must not pass for an image that nobody has labelled.
    paths |= {path for path in candidates if index.find(path.stem)}
    shape_counts: Counter[str] = Counter()
    paths_by_image: dict[Path, list[Path]] = {}
    stroked: dict[Path, set[str]] = {}
    filled: set[str] = set()
    for path in sorted(paths):
        stated = f"{path.stem}.jpg"
        # A broken file is reported when it is drawn, so that the others can still be used.
        with suppress(DataError), parsing(path, "labelme's JSON"):
            content = _load(path)
            stated = (content.get("imagePath") or stated).strip().replace("\\", "/")
            shape_counts.update(checked_name(shape["label"], path) for shape in content["shapes"])
            for shape in content["shapes"]:
                names_of_kind = (
                    stroked.setdefault(path, set()) if shape.get("shape_type") in _STROKE_KINDS else filled
                )
                names_of_kind.add(name_key(str(shape["label"])))
        paths_by_image.setdefault(_find_image(path, stated, index), []).append(path)

    class_files = [file for file in files if file.name == "labels.txt"][:1]
    # Without a list, a class is called as most of its shapes are.
    commonest = {name_key(name): name for name, _ in reversed(shape_counts.most_common())}
    names = _listed_labels(class_files[0]) if class_files else sorted(commonest.values())
    value_by_name, values = number_classes([IGNORED, _LABELME_BACKGROUND, *names], root)
    by_key = {name_key(name): value for name, value in reversed(value_by_name.items())}
    value_by_name = {
        name: by_key[name_key(name)] for name in shape_counts if name_key(name) in by_key
    } | value_by_name
    annotations = AnnotationSet("labelme", root, values, class_files, stroked=stroked, filled=filled)
    for image, json_files in paths_by_image.items():
        shapes = (LabelmeShapes(path, value_by_name) for path in json_files)
        annotations.add(split_of(json_files[0].parent.relative_to(root)), annotations.make_pair(image, *shapes))
    annotations.unlabelled = [image for image in images if image not in paths_by_image]
    return annotations


class _Region(NamedTuple):
    """`area` includes the holes, `contour` is the outer one, and `points` are those of its shape."""

    area: int
    label: int
    contour: np.ndarray
    points: np.ndarray


def _draw_ring(rings: Sequence[np.ndarray], holes: np.ndarray) -> np.ndarray:
    canvas = Image.new("L", (holes.shape[1], holes.shape[0]))
    ImageDraw.Draw(canvas).polygon(rings[0].ravel().tolist(), fill=1, outline=1)
    return np.asarray(canvas) * ~holes


def _outer_regions(patch: Patch, label: int, simplify: bool) -> Iterator[_Region]:
    inside, corner = patch.inside.view(np.uint8), np.array([patch.left, patch.top], np.int32)
    for contour in cv2.findContours(inside, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
        filled, points = cv2.fillPoly(np.zeros_like(inside), [contour], 1), contour[:, 0]
        if simplify and len(points) > 2:
            draw = functools.partial(_draw_ring, holes=filled > inside)
            (points,) = simplified([points], draw, int(np.count_nonzero(filled[patch.inside])))
        yield _Region(int(np.count_nonzero(filled)), label, contour[:, 0] + corner, points.astype(int) + corner)


def _regions(draft: Draft) -> Iterator[_Region]:
    """Each object, simplified, and each connected region of the rest, exactly."""
    labels, objects = draft.labels, draft.object_numbers()
    for patch in object_patches(objects):
        yield from _outer_regions(patch, int(labels[patch.first_pixel()]), simplify=True)
    for label in count_values(labels)[0].tolist():
        # Joined by sides only. Two regions could cross at a corner, and then neither would lie within the other.
        numbered, _ = ndimage.label((labels == label) & (objects == 0))
        for number, (rows, columns) in enumerate(ndimage.find_objects(numbered), 1):
            patch = Patch(rows.start, columns.start, numbered[rows, columns] == number)
            yield from _outer_regions(patch, label, simplify=False)


def _trace(draft: Draft, background: int | None) -> Iterator[tuple[int, np.ndarray]]:
    """Polygons that give the labels when they are filled: each one's label and N×2 x and y, largest first.

    A polygon has no holes: what lies in a hole is a later and smaller polygon. So the `background` has polygons
    only within other regions.
    """
    covered = np.zeros(draft.labels.shape, np.uint8)
    for _, label, contour, points in sorted(_regions(draft), key=lambda region: -region.area):
        if label != background or covered[contour[0, 1], contour[0, 0]]:
            cv2.fillPoly(covered, [contour], 1)
            yield label, points


def _shape(label: str, points: np.ndarray) -> dict[str, Any]:
    if len(points) == 2 and np.ptp(points, axis=0).all():
        points = points[[0, 1, 0]]
    # A dot, or a line along a row or a column, has too few corners for a polygon.
    kind = "polygon" if len(points) > 2 else "rectangle"
    corners = points if kind == "polygon" else np.array([points.min(0), points.max(0) + 0.9])
    return dict(label=label, points=corners.tolist(), group_id=None, shape_type=kind, flags={})


def write(folder: Path, drafts: Iterable[Draft], legend: Legend, copies: ImageCopies) -> None:
    """With a polygon for each region."""
    names = {
        label: _LABELME_BACKGROUND if name == BACKGROUND else name for label, (name, _) in legend.entries.items()
    }
    for draft in drafts:
        name, suffix = copies.write(draft, folder)
        content = dict(
            version=_VERSION,
            flags={},
            shapes=[_shape(names[label], points) for label, points in _trace(draft, legend.background)],
            imagePath=PurePosixPath(name).name + suffix,
            imageData=None,
            imageHeight=draft.labels.shape[0],
            imageWidth=draft.labels.shape[1],
        )
        write_text(folder / f"{name}.json", json.dumps(content))
    # labelme's converters require these two first.
    listed = dict.fromkeys([IGNORED, _LABELME_BACKGROUND, *names.values()])
    write_text(folder / "labels.txt", "".join(f"{name}\n" for name in listed))
