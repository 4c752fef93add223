"""labelme's JSON: a file for each image."""

import base64
import io
import json
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.annotations.class_files import read_class_file
from mmseg_vbll.io.annotations.drawing import Patch, ShapeAnnotation, Size, box_around, check_outlines
from mmseg_vbll.io.annotations.export import AnnotationSet, class_name, image_named, number_classes, split_of
from mmseg_vbll.io.annotations.names import IGNORED, name_key, tidy
from mmseg_vbll.io.listing import Pair, PathIndex, is_image, without_extension
from mmseg_vbll.io.text_files import MEBIBYTE, has_json_key, parsing, read_text

# A file may hold a copy of its image.
_MAX_BYTES = 256 * MEBIBYTE
# The width that labelme's own converters give to lines and points.
_STROKE = 10


def _patch(shape: Mapping[str, Any], corners: np.ndarray, canvas: Image.Image) -> Patch:
    """Drawn with Pillow, as labelme does, so that a shape includes its outline. `canvas` is left blank."""
    kind, size = shape.get("shape_type") or "polygon", (canvas.height, canvas.width)
    points, pen = [(x, y) for x, y in corners.tolist()], ImageDraw.Draw(canvas)
    if kind in ("polygon", "oriented_rectangle"):
        pen.polygon(points, fill=1, outline=1)
    elif kind == "rectangle":
        pen.rectangle([*corners.min(0), *corners.max(0)], fill=1)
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
            if (name := class_name(shape["label"], self)) not in self.values:
                raise DataError(f"{self} has the label {name!r}, which labels.txt lacks. Correct either.")
            yield self.values[name], _patch(shape, corners, canvas)


def _image_of(path: Path, stated: str, index: PathIndex) -> Path:
    """`imagePath` goes stale when files are moved or renamed, so a file of the same name beside it comes first."""
    named = Path(os.path.normpath(path.parent / stated))
    alike = index.find(path.with_suffix("").as_posix())
    beside = [image for image in alike if image.parent == path.parent]
    if named in beside:
        return named
    if not beside and (image := image_named(named, index.find(stated))):
        return image
    found = beside or alike or index.find(stated)
    return found[0] if len(found) == 1 else named


def _listed_labels(path: Path) -> list[str]:
    """A file in labelme's own form has a name on each line, even one with commas or numbers."""
    with parsing(path, "a list of classes"):
        lines = [class_name(line, path) for line in read_text(path).splitlines() if tidy(line)]
    return lines if lines[:1] == [IGNORED] else list(read_class_file(path))


def read(root: Path, files: Sequence[Path]) -> AnnotationSet | None:
    candidates = [file for file in files if file.suffix.lower() == ".json"]
    paths = {path for path in candidates if has_json_key(path, "shapes", "imageData")}
    if not paths:
        return None
    images = list(filter(is_image, files))
    index, stated, uses = PathIndex(images), {}, Counter[str]()
    # An empty or garbled file must not pass for an image that nobody has labelled.
    paths |= {path for path in candidates if index.find(path.stem)}
    for path in sorted(paths):
        stated[path] = f"{path.stem}.jpg"
        # A broken file is reported when it is drawn, so that the others can still be used.
        with suppress(DataError), parsing(path, "labelme's JSON"):
            content = _load(path)
            stated[path] = (content.get("imagePath") or stated[path]).strip().replace("\\", "/")
            uses.update(class_name(shape["label"], path) for shape in content["shapes"])

    listed = [file for file in files if file.name == "labels.txt"][:1]
    # Without a list, a class is called as most of its shapes are.
    commonest = {name_key(name): name for name, _ in reversed(uses.most_common())}
    names = _listed_labels(listed[0]) if listed else sorted(commonest.values())
    drawn, values = number_classes([IGNORED, "_background_", *names], root)
    by_key = {name_key(name): value for name, value in reversed(drawn.items())}
    drawn = {name: by_key[name_key(name)] for name in uses if name_key(name) in by_key} | drawn
    export = AnnotationSet("labelme", root, values, listed)
    drawings: dict[Path, list[ShapeAnnotation]] = {}
    for path, name in stated.items():
        drawings.setdefault(_image_of(path, name, index), []).append(LabelmeShapes(path, drawn))
    for image, own in drawings.items():
        name = without_extension(Path(os.path.relpath(image, root)).as_posix())
        export.add(split_of(own[0].path.parent.relative_to(root)), Pair(name, image, tuple(own)))
    export.unlabelled = [image for image in images if image not in drawings]
    return export
