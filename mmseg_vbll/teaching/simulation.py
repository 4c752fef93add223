"""Answer a session's questions from existing masks, as a person who looks only where asked would."""

import functools
import secrets
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.annotations import ShapeAnnotation
from mmseg_vbll.io.decoding import open_header
from mmseg_vbll.labels import MaskSpec
from mmseg_vbll.labels.mask_file import ImageInfo
from mmseg_vbll.log import progress_bar
from mmseg_vbll.teaching.records import Question
from mmseg_vbll.teaching.session import Session

FIRST_CLICKS = 2


class MaskReader:
    """Reads labels from the `masks` of a session's images, and adds their classes to the session."""

    def __init__(self, session: Session, spec: MaskSpec, masks: Mapping[Path, Path | ShapeAnnotation]) -> None:
        self._images, self._spec, self._masks = session.encoder.images, spec, masks
        palette: Sequence[Sequence[int] | None] = spec.encoding.palette or [None] * len(spec.classes)
        #: The session's label for each class of the masks.
        self.labels = [session.add_class(*entry) for entry in zip(spec.classes, palette, strict=True)]
        self._read = functools.lru_cache(1)(self._read_file)

    def _read_file(self, file: str, size: tuple[int, int]) -> np.ndarray:
        path = self._images.root / file
        with open_header(path) as header:
            return self._spec.read_labels(ImageInfo(path, size, header.orientation), self._masks[path])

    def _mask(self, image: int) -> np.ndarray:
        part = self._images.parts[image]
        top, left, bottom, right = part.box
        return self._read(part.file, part.file_size)[top:bottom, left:right]

    def answer(self, question: Question) -> int | None:
        """The class at that one pixel, or None where the mask is void."""
        zoom = self._images.parts[question.image].zoom
        value = self._mask(question.image)[int(question.y / zoom), int(question.x / zoom)]
        return self.labels[value] if value < len(self.labels) else None

    def click(self, image: int, label: int, random: np.random.Generator) -> tuple[float, float] | None:
        """A random point of that class in the picture, if it has one."""
        pixels = np.argwhere(self._mask(image) == self.labels.index(label))
        if not len(pixels):
            return None
        y, x = (random.choice(pixels) + 0.5) * self._images.parts[image].zoom
        return x, y


def _label_count(session: Session) -> int:
    state = session.state()
    return state.answers + state.strokes


def click_first(session: Session, masks: MaskReader, random: np.random.Generator) -> None:
    """Give each class its first clicks, in different images if it can."""
    wanted = {label: FIRST_CLICKS - session.state().classes[label].labels for label in masks.labels}
    images = session.encoder.images
    order = [index for file in random.permutation(list(images.parts_of)) for index in images.parts_of[file]]
    for image in filter(images.is_readable, order * FIRST_CLICKS):
        for label in (label for label in wanted if wanted[label] > 0):
            if point := masks.click(image, label, random):
                session.paint(secrets.token_hex(8), image, label, [point], 0.5)
                wanted[label] -= 1


def answer_questions(session: Session, answer: Callable[[Question], int | None], count: int) -> None:
    """Go on until the session has `count` clicks and answers in all."""
    for _ in progress_bar(range(count - _label_count(session)), "Answering", unit="question"):
        if (question := session.next_question()) is None:
            if not session.state().can_predict:
                raise DataError("The masks show fewer than two classes. Give masks of more images.")
            return
        session.answer(secrets.token_hex(8), question.id, answer(question))
