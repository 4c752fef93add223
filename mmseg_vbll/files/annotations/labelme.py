"""labelme's JSON: a file for each image."""

import base64
import io
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from pycocotools import mask as coco_mask

from mmseg_vbll.errors import DataError
from mmseg_vbll.files.annotations.class_files import read_class_file
from mmseg_vbll.files.annotations.drawing import Drawing, Patch, Region, Size, check_points
from mmseg_vbll.files.annotations.export import Export, number_classes, split_of
from mmseg_vbll.files.annotations.names import IGNORED
from mmseg_vbll.files.annotations.text import MEBIBYTE, mentions, parsing, read_text
from mmseg_vbll.files.listing import Pair, PathIndex, is_image, without_extension

# A file may hold a copy of its image.
_MAX_BYTES = 256 * MEBIBYTE
# The width that labelme's own converters give to lines and points.
_STROKE = 10
_MAX_PATCH = 2**16


def _region(shape: Mapping[str, Any], size: Size) -> Region:
    """Drawn with Pillow, as labelme does, so that a shape includes its outline."""
    kind, corners = shape.get("shape_type") or "polygon", np.array(shape["points"], float).reshape(-1, 2)
    check_points(corners)
    points, canvas = [(x, y) for x, y in corners.tolist()], Image.new("L", size[::-1])
    pen = ImageDraw.Draw(canvas)
    if kind in ("polygon", "oriented_rectangle"):
        pen.polygon(points, fill=1, outline=1)
    elif kind == "rectangle":
        pen.rectangle([*corners.min(0), *corners.max(0)], fill=1)
    elif kind in ("circle", "point"):
        radius = math.dist(*points) if kind == "circle" else _STROKE / 2
        if radius > 4 * max(size):
            raise ValueError("a circle is far larger than the image")
        pen.ellipse([*(corners[0] - radius), *(corners[0] + radius)], fill=1, outline=1)
    elif kind in ("line", "linestrip"):
        pen.line(points, fill=1, width=_STROKE)
    elif kind == "mask":
        with Image.open(io.BytesIO(base64.b64decode(shape["mask"]))) as patch:
            canvas.paste(patch.convert("L").point(lambda value: value > 0), (int(points[0][0]), int(points[0][1])))
    else:
        raise ValueError(f"the shape_type {kind!r} has no area")
    box = canvas.getbbox() or (0, 0, 1, 1)
    # Many large shapes would fill the memory as patches, and many specks are slow to encode at the image's size.
    if (box[2] - box[0]) * (box[3] - box[1]) > _MAX_PATCH:
        return coco_mask.encode(np.asfortranarray(canvas))
    return Patch(box[1], box[0], np.asarray(canvas.crop(box)).view(bool))


def _load(path: Path) -> Any:
    return json.loads(read_text(path, _MAX_BYTES))


def _name(shape: Mapping[str, Any]) -> str:
    return str(shape["label"]).strip()


@dataclass(frozen=True)
class LabelmeDrawing(Drawing):
    """`values` has the mask value of each label."""

    values: dict[str, int] = field(compare=False)

    def shapes(self, size: Size) -> Iterator[tuple[int, Region]]:
        content = _load(self.path)
        self.check_size((content.get("imageHeight") or size[0], content.get("imageWidth") or size[1]), size)
        for shape in content["shapes"]:
            if _name(shape) not in self.values:
                raise DataError(f"{self} has the label {_name(shape)!r}, which labels.txt lacks. Correct either.")
            yield self.values[_name(shape)], _region(shape, size)


def _image_of(path: Path, stated: str, index: PathIndex) -> Path:
    """`imagePath` goes stale when files are moved or renamed, so a file of the same name beside it comes first."""
    named = Path(os.path.normpath(path.parent / stated))
    alike = index.find(path.with_suffix("").as_posix())
    beside = [image for image in alike if image.parent == path.parent]
    if named in beside or (not beside and named.is_file()):
        return named
    found = beside or alike or index.find(stated)
    return found[0] if len(found) == 1 else named


def _listed_labels(path: Path) -> list[str]:
    """A file in labelme's own form has a name on each line, even one with commas or numbers."""
    with parsing(path, "a list of classes"):
        lines = [line.strip() for line in read_text(path).splitlines() if line.strip()]
    return lines if lines[:1] == [IGNORED] else list(read_class_file(path))


def read(root: Path, files: Sequence[Path]) -> Export | None:
    candidates = [file for file in files if file.suffix.lower() == ".json"]
    paths = {path for path in candidates if mentions(path, "shapes", "imageData")}
    if not paths:
        return None
    images = list(filter(is_image, files))
    index, stated, labels = PathIndex(images), {}, set()
    # An empty or garbled file must not pass for an image that nobody has labelled.
    paths |= {path for path in candidates if index.find(path.stem)}
    for path in sorted(paths):
        stated[path] = f"{path.stem}.jpg"
        # A broken file is reported when it is drawn, so that the others can still be used.
        with suppress(DataError), parsing(path, "labelme's JSON"):
            content = _load(path)
            labels |= set(map(_name, content["shapes"]))
            stated[path] = content["imagePath"].replace("\\", "/")

    listed = [file for file in files if file.name == "labels.txt"][:1]
    drawn, values = number_classes(
        [IGNORED, "_background_", *(_listed_labels(listed[0]) if listed else sorted(labels))], root
    )
    export = Export("labelme", root, values, listed)
    drawings: dict[Path, list[Drawing]] = {}
    for path, name in stated.items():
        drawings.setdefault(_image_of(path, name, index), []).append(LabelmeDrawing(path, drawn))
    for image, own in drawings.items():
        name = without_extension(Path(os.path.relpath(image, root)).as_posix())
        export.add(split_of(own[0].path.parent.relative_to(root)), Pair(name, image, tuple(own)))
    export.unlabelled = [image for image in images if image not in drawings]
    return export
