"""Read and write answers.jsonl, the journal of classes and strokes that `teach` keeps."""

import json
import os
import secrets
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.annotations.annotation_set import AnnotationSet
from mmseg_vbll.io.annotations.class_names import IGNORED, checked_name, name_key
from mmseg_vbll.io.annotations.shapes import VOID, Patch, ShapeAnnotation, Size, box_around, check_outlines
from mmseg_vbll.io.atomic import write_text
from mmseg_vbll.io.text_files import parsing
from mmseg_vbll.io.versioned import VersionedJson

ANSWERS_FILE = "answers.jsonl"
_HEADER = VersionedJson("mmseg-vbll-answers", 1, "a journal of answers")
_MAX_RADIUS = 2048
#: The label of an answer that neither labels nor erases.
CANT_TELL = -1


@dataclass(frozen=True)
class Stroke:
    """A click or a brush stroke. Later ones paint over earlier ones.

    Attributes:
        image: its path below the journal's folder of images.
        size: the upright image's height and width.
        label: the class's index. None erases, and CANT_TELL does nothing.
        points: the path, as x and y. The top left pixel spans 0 to 1.
        radius: of the brush, in pixels. Up to 0.5, a point labels one pixel.
        notes: whatever else `teach` keeps, such as how the question was drawn. They change no label.
        key: unique in its journal.
        box: top, left, bottom and right. If given, the brush marks nothing outside it.
    """

    image: str
    size: Size
    label: int | None
    points: Sequence[Sequence[float]]
    radius: float = 0
    notes: Mapping[str, Any] = field(default_factory=dict)
    key: str = field(default_factory=lambda: secrets.token_hex(8))
    box: Sequence[int] | None = None

    def patch(self) -> Patch:
        """The pixels under the brush."""
        points, radius = np.floor(self.points), round(self.radius)
        left, top, right, bottom = box_around(points, self.size, radius + 1)
        inside = np.zeros((bottom - top, right - left), np.uint8)
        # OpenCV draws nothing for a single point, so the last is repeated.
        path = (np.vstack([points, points[-1]]) - (left, top)).astype(np.int32)
        cv2.polylines(inside, [path], False, 1, max(1, 2 * radius))
        if self.box:
            rows, columns = np.ogrid[top:bottom, left:right]
            inside &= (
                (rows >= self.box[0]) & (rows < self.box[2]) & (columns >= self.box[1]) & (columns < self.box[3])
            )
        return Patch(top, left, inside.view(bool))


def paint(strokes: Iterable[Stroke], top: int, left: int, height: int, width: int) -> np.ndarray:
    """The labels that one image's strokes leave in a window of it. The rest is 255."""
    labels = np.full((height, width), VOID, np.uint8)
    for stroke in strokes:
        x0, y0, x1, y1 = box_around(np.array(stroke.points), stroke.size, stroke.radius + 2)
        if x0 < left + width and left < x1 and y0 < top + height and top < y1 and stroke.label != CANT_TELL:
            patch = stroke.patch()
            row, column = patch.top - top, patch.left - left
            inside = patch.inside[max(-row, 0) : max(height - row, 0), max(-column, 0) : max(width - column, 0)]
            box = labels[max(row, 0) :, max(column, 0) :][: inside.shape[0], : inside.shape[1]]
            box[inside] = VOID if stroke.label is None else stroke.label
    return labels


def _plain(value: Any) -> Any:
    """JSON's form of a NumPy array or number."""
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"{value!r} is not JSON")
    return value.tolist()


class Journal:
    """The answers in a folder. A change is on disk when its method returns; if it raises, nothing has changed.

    One thread may write at a time, in a process that has locked the folder. Any number may read.

    Attributes:
        images: the folder of the images. None in a new journal.
        classes: their names, by label.
        palette: their RGB colours.
        strokes: those that have not been undone, oldest first, by their keys.
        undone: the others, with the labels that they had then.
    """

    def __init__(self, folder: Path) -> None:
        self.path = folder / ANSWERS_FILE
        self.images: Path | None = None
        self.classes: list[str] = []
        self.palette: list[list[int]] = []
        self.strokes: dict[str, Stroke] = {}
        self.undone: dict[str, Stroke] = {}
        self._length, self._line_break = 0, b""
        if self.path.exists():
            self._read()

    def _read(self) -> None:
        with parsing(self.path, _HEADER.kind):
            # What follows the last line break was cut off by a kill, and so was never confirmed.
            header, *lines, unfinished = (content := self.path.read_bytes()).split(b"\n")
            stated = json.loads(header)
            if stated.get("format") != _HEADER.format:
                raise DataError(f"{self.path} is not {_HEADER.kind}. {_HEADER.advice}")
            if stated[_HEADER.version_key] > _HEADER.version:
                raise DataError(f"{self.path} is from a newer mmseg-vbll. Upgrade mmseg-vbll.")
        self._length = len(content) - len(unfinished)
        # But an editor may have saved a whole line with none.
        with suppress(ValueError):
            json.loads(unfinished)
            self._length, self._line_break, lines = len(content), b"\n", [*lines, unfinished]
        for number, line in enumerate(lines, 2):
            with parsing(f"Line {number} of {self.path}", "an answer"):
                if line.strip():
                    self._apply(self._checked(json.loads(line)))

    def _checked(self, event: dict[str, Any]) -> dict[str, Any]:
        """Raises ValueError, TypeError or LookupError unless the event can follow those so far."""
        kind = event["type"]
        if kind == "class":
            name, label = checked_name(event["name"], self.path), event["label"]
            others = [other for index, other in enumerate(self.classes) if index != label]
            if name_key(name) in map(name_key, [IGNORED, *others]):
                raise ValueError(f"the class name {name!r} is taken")
            if label not in range(min(len(self.classes) + 1, VOID - 1)):
                raise ValueError(f"classes are numbered from 0, with no gap, and at most {VOID - 1}")
            red, green, blue = bytes(event["colour"])
            return event | dict(name=name, label=int(label), colour=[red, green, blue])
        if kind == "stroke":
            (height, width), points = map(int, event["size"]), np.array(event["points"], float)
            if points.shape[1:] != (2,) or min(height, width) < 1 or not 0 <= event["radius"] <= _MAX_RADIUS:
                raise ValueError(f"a stroke needs a size, points of x and y, and a radius up to {_MAX_RADIUS}")
            if event["label"] not in (None, CANT_TELL, *range(len(self.classes))):
                raise ValueError(f"there is no class {event['label']}")
            if self.images is None or event["key"] in self.strokes or event["key"] in self.undone:
                raise ValueError("strokes follow the folder of the images, and each has a key of its own")
            if event.get("box") is not None and np.array(event["box"], int).shape != (4,):
                raise ValueError("a stroke's box needs a top, left, bottom and right")
            check_outlines([points], (height, width))
            label = None if event["label"] is None else int(event["label"])
            return event | dict(image=os.fspath(event["image"]), size=(height, width), label=label)
        if kind == "undo" and event["key"] not in self.strokes:
            raise ValueError(f"there is no stroke {event['key']!r} to undo")
        if kind == "remove_class":
            used = {stroke.label for stroke in self.strokes.values()}
            if event["label"] not in set(range(len(self.classes))) - used:
                raise ValueError("only a class with no strokes can be removed")
        elif kind not in ("images", "undo"):
            raise ValueError(f"the type {kind!r} is unknown")
        return event

    def _apply(self, event: dict[str, Any]) -> None:
        if event["type"] == "images":
            self.images = Path(os.path.abspath(self.path.parent / event["folder"]))
        elif event["type"] == "class":
            place = slice(event["label"], event["label"] + 1)
            self.classes[place], self.palette[place] = [event["name"]], [event["colour"]]
        elif event["type"] == "undo":
            self.undone[event["key"]] = self.strokes.pop(event["key"])
        elif event["type"] == "remove_class":
            del self.classes[event["label"]], self.palette[event["label"]]
            for key, stroke in self.strokes.items():
                if stroke.label is not None and stroke.label > event["label"]:
                    self.strokes[key] = replace(stroke, label=stroke.label - 1)
        else:
            self.strokes[event["key"]] = Stroke(**{key: event[key] for key in event if key != "type"})

    def _append(self, **event: Any) -> None:
        try:
            # Through JSON, so that what is kept here is what a later reader gets.
            event = self._checked(json.loads(json.dumps(event, default=_plain, allow_nan=False)))
        except (ValueError, TypeError, LookupError) as error:
            raise DataError(f"That cannot be saved: {error}.") from error
        if not self._length:
            write_text(self.path, _HEADER.dumps({}, indent=None))
            self._length = self.path.stat().st_size
        line = self._line_break + json.dumps(event, separators=(",", ":")).encode() + b"\n"
        try:
            with self.path.open("ab") as file:
                file.truncate(self._length)
                file.write(line)
                file.flush()
                os.fsync(file.fileno())
        except OSError:
            os.truncate(self.path, self._length)
            raise
        self._length, self._line_break = self._length + len(line), b""
        self._apply(event)

    def set_images(self, folder: Path) -> None:
        """Say where the images are, at the start or after they have moved."""
        if Path(os.path.abspath(folder)) != self.images:
            self._append(type="images", folder=os.path.abspath(folder))

    def set_class(self, label: int, name: str, colour: Sequence[int]) -> None:
        """Rename or recolour a class. The label `len(classes)` adds one."""
        self._append(type="class", label=int(label), name=name, colour=list(map(int, colour)))

    def remove_class(self, label: int) -> None:
        """Remove a class that no stroke has. Later classes move down, in the strokes too."""
        self._append(type="remove_class", label=int(label))

    def add(self, stroke: Stroke) -> None:
        self._append(type="stroke", **asdict(stroke))

    def undo(self, key: str) -> None:
        """Take back a stroke. To redo it, add it under a new key."""
        self._append(type="undo", key=key)

    def by_image(self) -> dict[str, list[Stroke]]:
        grouped: dict[str, list[Stroke]] = {}
        for stroke in self.strokes.values():
            grouped.setdefault(stroke.image, []).append(stroke)
        return grouped


@dataclass(frozen=True)
class PaintedStrokes(ShapeAnnotation):
    """One image's strokes. Their values are their labels, and the rest is void."""

    strokes: Sequence[Stroke] = field(compare=False)
    image: str

    def __str__(self) -> str:
        return f"{self.path} ({self.image})"

    def read_bytes(self) -> bytes:
        return repr([(stroke.label, stroke.points, stroke.radius, stroke.box) for stroke in self.strokes]).encode()

    def draw(self, size: Size, numbered: bool = False) -> np.ndarray:
        """Strokes outline no objects, so they have no numbers of their own."""
        for stroke in self.strokes:
            self.check_size(stroke.size, size)
        return paint(self.strokes, 0, 0, *size)


def read(root: Path, files: Iterable[Path]) -> AnnotationSet | None:
    if root / ANSWERS_FILE not in files:
        return None
    journal = Journal(root)
    values: dict[Any, str | None] = {**dict(enumerate(journal.classes)), VOID: None}
    colours = dict(zip(journal.classes, map(tuple, journal.palette), strict=True))
    annotations = AnnotationSet("answers", journal.images or root, values, [journal.path], dict(train=[]))
    annotations.colours = colours
    for image, strokes in sorted(journal.by_image().items()):
        if any(stroke.label not in (None, CANT_TELL) for stroke in strokes):
            painted = PaintedStrokes(journal.path, strokes, image)
            annotations.add("train", annotations.make_pair(annotations.root / image, painted))
    return annotations
