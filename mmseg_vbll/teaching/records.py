"""What a teaching session tells its page. Coordinates are in a picture's pixels, from its top left corner."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class ClassState:
    """`labels` counts its strokes and answers."""

    name: str
    colour: tuple[int, ...]
    labels: int


@dataclass(frozen=True)
class Unreadable:
    name: str
    reason: str


@dataclass(frozen=True)
class Accuracy:
    """The share of `count` random questions that the model had right, with a 95% interval.

    `skipped` more were asked among them and have no answer.
    """

    value: float
    low: float
    high: float
    count: int
    skipped: int


@dataclass(frozen=True)
class State:
    """The session at a glance.

    Attributes:
        revision: grows with every change of the labels or the classes.
        classes: by label.
        encoded: how many images have their features.
        total: how many will.
        unreadable: the files that are skipped.
        answers: to questions.
        strokes: clicks, strokes and erasures.
        can_predict: whether two classes have labels, or the session started from a model.
        accuracy: None until enough random questions are answered.
        accuracy_note: what that figure means, or why there is none.
        saved: whether model.pth has learned from every label.
    """

    revision: int
    classes: list[ClassState]
    encoded: int
    total: int
    unreadable: list[Unreadable]
    answers: int
    strokes: int
    can_predict: bool
    accuracy: Accuracy | None
    accuracy_note: str
    saved: bool


@dataclass(frozen=True)
class ImageState:
    """An image, or a part of a large one. The size is its picture's."""

    id: int
    name: str
    width: int
    height: int
    encoded: bool
    unreadable: bool
    labels: int


@dataclass(frozen=True)
class Layers:
    """The prediction as h×w bytes, which may be smaller than the picture.

    `labels` are 255 where there is no data. The `maps` run from low to high, and have no unit.
    """

    revision: int
    labels: np.ndarray
    maps: dict[str, np.ndarray]


@dataclass(frozen=True)
class Mark:
    """A stroke or an answer. With no `label` it erases what lies under it."""

    key: str
    label: int | None
    points: list[tuple[float, float]]
    radius: float
    answer: bool


@dataclass(frozen=True)
class Question:
    """Which class is the pixel with the centre `x`, `y`?

    `span` is the side of the surroundings worth showing. An `unfamiliar` point is unlike all that have labels.
    """

    id: int
    image: int
    x: float
    y: float
    span: float
    unfamiliar: bool
