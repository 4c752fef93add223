"""`Session`, which holds everything that the page of `teach` can see and do."""

import hashlib
import itertools
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from mmseg_vbll.datasets.public import distinct_colours
from mmseg_vbll.errors import CheckpointError, DataError
from mmseg_vbll.inference.loading import read_checkpoint
from mmseg_vbll.inference.model import LoadedModel
from mmseg_vbll.inference.model_folder import ModelFolder
from mmseg_vbll.io.annotations.answers import CANT_TELL, Journal, Stroke
from mmseg_vbll.io.annotations.class_names import name_key, tidy_name
from mmseg_vbll.teaching import accuracy
from mmseg_vbll.teaching.asking import Asked, Asker
from mmseg_vbll.teaching.encoder import Encoder
from mmseg_vbll.teaching.examples import LabelledPixels, parts_under
from mmseg_vbll.teaching.images import Part
from mmseg_vbll.teaching.knowledge import OVERLAYS, Knowledge
from mmseg_vbll.teaching.records import ClassState, ImageState, Layers, Mark, Question, State, Unreadable
from mmseg_vbll.teaching.taught_model import taught_model

_MOST_POINTS, _MOST_RADIUS, _MOST_KEY, _MOST_NAME = 10_000, 256, 64, 100
# The side of a question's surroundings, as a share of its image's.
_SURROUNDINGS = 0.5
# The key of a checkpoint's `meta` that says what it was taught from.
_SOURCE_KEY = "taught_from"


class Session:
    """Every method is thread-safe. A change is on disk when its method returns, or else nothing has changed.

    Bad arguments raise DataError, and a failed write OSError. A `key` names a stroke or an answer, and one that
    was seen before is ignored, so a request may be repeated. Learning waits until a prediction is asked for.

    Args:
        folder: where the model goes. The caller has locked it.
        journal: the answers in that folder.
        model: the starting model, or one whose head is still to be learned.
        encoder: of the images.
        asker: draws the questions.
    """

    def __init__(
        self, folder: ModelFolder, journal: Journal, model: LoadedModel, encoder: Encoder, asker: Asker
    ) -> None:
        self.folder, self.encoder = folder.path.absolute(), encoder
        self._model_folder, self._journal, self.model, self._asker = folder, journal, model, asker
        self._images, self._pixels = encoder.images, LabelledPixels(encoder)
        self._parts_under = {key: parts_under(stroke, self._images) for key, stroke in journal.strokes.items()}
        encoder.hurry(itertools.chain(*self._parts_under.values()))
        self._settings = repr([model.cfg.to_dict(), model.options, list(self._images.parts_of)])
        self._revision, self._learned, self._saved = 0, -1, -1
        # Written again, the same model would differ in its last digits, and so void the rules made for it.
        with suppress(CheckpointError, FileNotFoundError):
            if read_checkpoint(folder.checkpoint)["meta"].get(_SOURCE_KEY) == self._source_hash():
                self._saved = 0
        self._knowledge: Knowledge | None = None
        # Every question by its id, the ids of the unanswered ones with the next last, and each answer's question.
        self._asked: list[Asked] = []
        self._open: list[int] = []
        self._question_of: dict[str, int] = {}
        # `_lock` guards the journal and the questions, and is never held for long. It is the last one taken.
        self._saving, self._learning, self._lock = threading.Lock(), threading.RLock(), threading.RLock()

    def _source_hash(self) -> str:
        return hashlib.sha256(self._journal.path.read_bytes() + self._settings.encode()).hexdigest()

    def _part(self, image: int) -> Part:
        if image not in range(len(self._images.parts)):
            raise DataError(f"There is no image {image}. Reload the page.")
        return self._images.parts[image]

    def _check_label(self, label: int | None) -> None:
        if label is not None and label not in range(len(self._journal.classes)):
            raise DataError(f"There is no class {label}. Reload the page.")

    def state(self) -> State:
        with self._lock:
            journal, base = self._journal, self.encoder.widths.base
            counts = Counter(stroke.label for stroke in journal.strokes.values())
            answers = sum("question" in stroke.notes for stroke in journal.strokes.values())
            classes = [
                ClassState(name, tuple(journal.palette[label]), counts[label])
                for label, name in enumerate(journal.classes)
            ]
            estimate, note = accuracy.estimate(journal)
            readable = [index for index in range(len(self._images.parts)) if self._images.is_readable(index)]
            return State(
                revision=self._revision,
                classes=classes,
                encoded=int(self.encoder.encoded[readable].sum()),
                total=len(readable),
                unreadable=[Unreadable(*entry) for entry in self._images.unreadable.items()],
                answers=answers,
                strokes=len(journal.strokes) - answers,
                can_predict=base > 0 or sum(entry.labels > 0 for entry in classes) > 1,
                accuracy=estimate,
                accuracy_note=note,
                saved=self._saved == self._revision,
            )

    def images(self) -> list[ImageState]:
        with self._lock:
            labelling = (s for s in self._journal.strokes.values() if s.label not in (None, CANT_TELL))
            counts = Counter(index for stroke in labelling for index in self._parts_under[stroke.key])
        encoded, is_readable = self.encoder.encoded.tolist(), self._images.is_readable
        return [
            ImageState(i, part.name, *part.picture_size[::-1], encoded[i], not is_readable(i), counts[i])
            for i, part in enumerate(self._images.parts)
        ]

    def picture(self, image: int) -> np.ndarray:
        """H×W×3 RGB bytes, ready to show."""
        self._part(image)
        return self._images.picture(image)

    def marks(self, image: int) -> list[Mark]:
        """The image's strokes and answers, oldest first."""
        part = self._part(image)
        with self._lock:
            strokes = [s for key, s in self._journal.strokes.items() if image in self._parts_under[key]]
        return [
            Mark(
                stroke.key,
                stroke.label,
                [(x, y) for x, y in part.to_picture(np.array(stroke.points)).tolist()],
                stroke.radius * part.zoom,
                "question" in stroke.notes,
            )
            for stroke in strokes
            if stroke.label != CANT_TELL
        ]

    def _set_class(self, label: int, name: str, colour: Sequence[int]) -> None:
        if not 0 < len(name.strip()) <= _MOST_NAME:
            raise DataError(f"A class needs a name of 1 to {_MOST_NAME} characters.")
        self._journal.set_class(label, name, colour)
        self._revision += 1

    def add_class(self, name: str, colour: Sequence[int] | None = None) -> int:
        """Return its label, or that of the class that has this name already."""
        with self._lock:
            keys, palette = list(map(name_key, self._journal.classes)), self._journal.palette
            if (key := name_key(tidy_name(name))) in keys:
                return keys.index(key)
            unused = (colour for colour in distinct_colours(len(keys) + 1) if colour not in palette)
            self._set_class(len(keys), name, colour or next(unused, (128, 128, 128)))
            return len(keys)

    def rename_class(self, label: int, name: str) -> None:
        with self._lock:
            self._check_label(label)
            self._set_class(label, name, self._journal.palette[label])

    def remove_class(self, label: int) -> None:
        """Remove a class that has no strokes or answers. Later classes move down."""
        with self._learning, self._lock:
            self._check_label(label)
            if label < self.encoder.widths.base:
                raise DataError("A class of the model that this session started from cannot be removed.")
            self._journal.remove_class(label)
            self._revision += 1
            for asked in self._asked:
                if asked.guess is not None and asked.guess >= label:
                    asked.guess = None if asked.guess == label else asked.guess - 1

    def _is_new(self, key: str) -> bool:
        if not 0 < len(key) <= _MOST_KEY:
            raise DataError(f"A stroke's key needs 1 to {_MOST_KEY} characters.")
        return key not in self._journal.strokes and key not in self._journal.undone

    def _add(
        self, key: str, part: Part, label: int | None, points: np.ndarray, radius: float, notes: dict
    ) -> None:
        box = None if part.size == part.file_size else part.box
        stroke = Stroke(part.file, part.file_size, label, points.tolist(), radius, notes, key, box=box)
        self._journal.add(stroke)
        self._parts_under[key] = parts_under(stroke, self._images)
        self._revision += 1

    def paint(
        self, key: str, image: int, label: int | None, points: Sequence[Sequence[float]], radius: float
    ) -> None:
        """Add a stroke through `points`, or a click if there is one. With no `label` it erases."""
        part = self._part(image)
        if not (0 < len(points) <= _MOST_POINTS and 0 < radius <= _MOST_RADIUS and {*map(len, points)} == {2}):
            raise DataError(
                f"A stroke needs 1 to {_MOST_POINTS:,} points of x and y, and a radius up to {_MOST_RADIUS}."
            )
        with self._lock:
            if self._is_new(key):
                self._check_label(label)
                self._add(key, part, label, part.to_file(np.array(points, float)).round(2), radius / part.zoom, {})

    def undo(self, key: str) -> None:
        """Take back a stroke or an answer. That answer's question is then the next one."""
        with self._lock:
            if key not in self._journal.undone:
                self._journal.undo(key)
                self._revision += 1
                if key in self._question_of:
                    self._open.append(self._question_of[key])

    def _learn(self) -> tuple[Knowledge | None, int, dict[str, list]]:
        """What the labels so far teach, with the revision and the classes that it goes with."""
        with self._learning:
            with self._lock:
                revision, journal = self._revision, self._journal
                strokes = [(stroke, self._parts_under[key]) for key, stroke in journal.strokes.items()]
                classes: dict[str, list] = dict(classes=list(journal.classes), palette=list(journal.palette))
            if revision != self._learned or self._knowledge is None:
                self.encoder.encode_first()
                examples, skipped = self._pixels.update(strokes)
                count = len(classes["classes"])
                self._knowledge = Knowledge.learn(examples, skipped, count, self.encoder, self._knowledge)
                self._learned = revision
            return self._knowledge, revision, classes

    def knowledge(self) -> Knowledge | None:
        """What the labels so far teach. None until two classes have some."""
        return self._learn()[0]

    def layers(self, image: int, maps: Sequence[str] = ()) -> Layers | None:
        """The prediction, with any of the `maps` 'epistemic' and 'unknown'. None until two classes have labels."""
        self._part(image)
        if not set(maps) <= set(OVERLAYS):
            raise DataError(f"The maps are {' and '.join(OVERLAYS)}.")
        features = self.encoder.features(image)
        knowledge, revision, _ = self._learn()
        return Layers(revision, *knowledge.draw(features, maps)) if knowledge else None

    def _ask(self) -> bool:
        """Open a new question, or return False if there is none."""
        if (knowledge := self.knowledge()) is None:
            return False
        with self._lock:
            answers = [stroke for stroke in self._journal.strokes.values() if "question" in stroke.notes]
        answered = set()
        for stroke in answers:
            for index in self._parts_under[stroke.key]:
                (x, y), part = stroke.points[0], self._images.parts[index]
                answered.add((index, int(y) - part.top, int(x) - part.left))
        if asked := self._asker.ask(knowledge, len(answers) + 1, answered):
            with self._lock:
                if asked.kind == "check":
                    taken = accuracy.check_numbers(self._journal) | {other.check or 0 for other in self._asked}
                    asked.check = max(taken, default=0) + 1
                self._asked.append(asked)
                self._open.insert(0, len(self._asked) - 1)
        return asked is not None

    def next_question(self) -> Question | None:
        """The same question until it is answered. None until two classes have labels."""
        with self._learning:
            # Another tab may answer a question at any moment.
            while not (waiting := self._open[-1:]):
                if not self._ask():
                    return None
        number, asked = waiting[0], self._asked[waiting[0]]
        (index, row, column), is_unfamiliar = asked.place, asked.kind == "unfamiliar"
        part = self._images.parts[index]
        x, y, span = (column + 0.5) * part.zoom, (row + 0.5) * part.zoom, _SURROUNDINGS * min(part.picture_size)
        return Question(number, index, x, y, span, is_unfamiliar)

    def answer(self, key: str, question: int, label: int | None) -> None:
        """No `label` means that the user cannot tell. A second answer to a question is learned, but not scored."""
        with self._lock:
            if not self._is_new(key):
                return
            self._check_label(label)
            if question not in range(len(self._asked)):
                raise DataError("That question was asked before `teach` was started again. Take the next one.")
            asked, is_open = self._asked[question], question in self._open
            (index, row, column), notes = asked.place, dict[str, object](question=asked.kind)
            if asked.check and is_open:
                notes |= dict(check=asked.check, right=label is not None and label == asked.guess)
            part = self._images.parts[index]
            point = np.array([[part.left + column + 0.5, part.top + row + 0.5]])
            self._add(key, part, CANT_TELL if label is None else label, point, 0.5, notes)
            if is_open:
                self._open.remove(question)
                self._question_of[key] = question

    def save(self) -> None:
        """Write config.py and model.pth, unless they are up to date."""
        with self._saving:
            with self._lock:
                if self._saved == self._revision:
                    return
                source = self._source_hash()
            knowledge, revision, classes = self._learn()
            if knowledge is None:
                raise DataError("There is no model yet. Label at least two classes.")
            cfg, checkpoint = taught_model(self.model, self.encoder, knowledge, classes)
            checkpoint["meta"][_SOURCE_KEY] = source
            self._model_folder.save(cfg, checkpoint)
            self._saved = revision
