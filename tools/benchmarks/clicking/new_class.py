"""Add a class with five strokes, to a session and to a model from whole masks, and see what the others lose."""

import secrets
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.ndimage import distance_transform_edt

from clicking.trial import Trial
from epistemic.data_sets import VOID, DataSet, Example
from mmseg_vbll.teaching.session import Session
from mmseg_vbll.teaching.simulation import answer_questions

#: The class that is added to each data set that has more than two.
ADDED = dict(camvid="car", dubai="water")
_STROKES, _RADIUS, _REACH = 5, 2, 30


def with_last(data_set: DataSet, examples: Sequence[Example]) -> tuple[DataSet, list[Example]]:
    """The same data, with the class to add as the last one."""
    names = sorted(data_set.classes, key=lambda name: name == ADDED[data_set.name])
    table = np.full(256, VOID, np.uint8)
    table[: len(names)] = [names.index(name) for name in data_set.classes]
    return replace(data_set, classes=tuple(names)), [replace(e, labels=table[e.labels]) for e in examples]


def without_last(data_set: DataSet, examples: Sequence[Example]) -> tuple[DataSet, list[Example]]:
    """Its pixels become void."""
    last = len(data_set.classes) - 1
    blanked = [
        replace(example, labels=np.where(example.labels == last, VOID, example.labels)) for example in examples
    ]
    return replace(data_set, classes=data_set.classes[:-1]), blanked


def _paint_strokes(trial: Trial, session: Session, label: int) -> None:
    """Each is level, and crosses the class's thickest region in an image that has much of it."""
    areas = (trial.masks == label).sum((1, 2))
    random = np.random.default_rng(trial.seed)
    repeats = bool(np.count_nonzero(areas) < _STROKES)
    for image in random.choice(len(areas), _STROKES, repeats, areas / areas.sum()).tolist():
        depth = distance_transform_edt(np.pad(trial.masks[image] == label, 1))[1:-1, 1:-1]
        row, column = np.unravel_index(depth.argmax(), depth.shape)
        reach = np.clip(depth.max() - _RADIUS - 1, 0, _REACH)
        points = [(column + 0.5 + side * reach, row + 0.5) for side in (-1, 1)]
        session.paint(secrets.token_hex(8), image, label, points, _RADIUS)


def taught_without_last(trial: Trial, count: int) -> Session:
    """The user cannot tell wherever a question falls on the last class."""
    last = len(trial.data_set.classes) - 1
    session = trial.session(classes=trial.data_set.classes[:-1])
    trial.click_first(session)
    answer_questions(session, lambda asked: None if (label := trial.true_answer(asked)) == last else label, count)
    return session


def add_last(trial: Trial, session: Session, before: Sequence[np.ndarray]) -> tuple[float, float]:
    """Return the change in the old classes' mIoU from the labels `before`, and the new class's IoU.

    The new class's pixels are left out of the change, since taking them over would count as a gain.
    """
    label = session.add_class(trial.data_set.classes[-1])
    _paint_strokes(trial, session, label)
    after = trial.shown(session)
    change = np.nanmean(trial.ious(after, ignored=label) - trial.ious(before, ignored=label))
    return float(change), float(trial.ious(after)[label])
