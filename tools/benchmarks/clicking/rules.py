"""Learning curves of each way to choose questions, with true answers and with some wrong ones."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from clicking.trial import Answerer, Trial
from mmseg_vbll.teaching.accuracy import CHECK_EVERY
from mmseg_vbll.teaching.learner import Learner
from mmseg_vbll.teaching.records import Question
from mmseg_vbll.teaching.session import Session
from mmseg_vbll.teaching.simulation import answer_questions

COUNT = 400
#: The numbers of answers at which a curve is scored, and those that the table shows.
STEPS = (50, 75, 100, 125, 150, 175, 200, 250, 300, COUNT)
SHOWN = (100, 200, COUNT)
_WRONG_SHARE, _PROBES = 0.1, 8192


def least_margin(learner: Learner, rows: Tensor, skipped: Tensor, generator: torch.Generator) -> int:
    first, second = learner.logits(rows).softmax(1).topk(2).values.unbind(1)
    return int((first - second).argmin())


def sometimes_wrong(trial: Trial) -> Answerer:
    """A tenth of the answers name a random other class."""
    random, classes = np.random.default_rng(trial.seed), len(trial.data_set.classes)

    def answer(question: Question) -> int | None:
        label, is_wrong = trial.true_answer(question), random.random() < _WRONG_SHARE
        return (label + int(random.integers(1, classes))) % classes if is_wrong and label is not None else label

    return answer


def asked_curve(
    trial: Trial, session: Session, answer: Answerer, steps: Sequence[int] = STEPS
) -> dict[str, float]:
    trial.click_first(session)
    curve = {}
    for count in steps:
        answer_questions(session, answer, count)
        curve[str(count)] = trial.miou(trial.shown(session))
    return curve


def clicked_curve(trial: Trial, places: Callable[[int], np.ndarray]) -> dict[str, float]:
    """`places` gives that many, after the first clicks."""
    curve = {}
    for count in SHOWN:
        session = trial.session()
        trial.click_first(session)
        for place in places(count - session.state().strokes):
            trial.click(session, place)
        curve[str(count)] = trial.miou(trial.shown(session))
    return curve


def random_places(trial: Trial, count: int) -> np.ndarray:
    return np.random.default_rng(trial.seed).integers(trial.masks.shape, size=(count, 3))


def balanced_places(trial: Trial, count: int) -> np.ndarray:
    """As many of each class. This needs the whole masks, as a person who looks for each class needs eyes."""
    labels = [label for label in range(len(trial.data_set.classes)) if (trial.masks == label).any()]
    each = [trial.places_of(label, count // len(labels) + 3)[2:] for label in labels]
    return np.stack(each, axis=1).reshape(-1, 3)[:count]


def _default_run(trial: Trial) -> dict[str, Any]:
    """The default rule's curve, its saved model's mIoU, and its intervals beside what they estimate."""
    session, intervals = trial.session(), []
    truths: list[float] = []
    rows, places = session.encoder.candidates(_PROBES, np.random.default_rng(0))
    labels = torch.from_numpy(trial.masks[tuple(places.T)])
    rows, labels = rows[labels < len(trial.data_set.classes)], labels[labels < len(trial.data_set.classes)]

    def accuracy() -> float:
        knowledge = session.knowledge()
        assert knowledge is not None
        return float((knowledge.learner.logits(rows).argmax(1) == labels).float().mean())

    def answer(question: Question) -> int | None:
        state, label = session.state(), trial.true_answer(question)
        if state.accuracy and state.answers % 50 == 0:
            intervals.append(
                [state.accuracy.low, state.accuracy.high, np.mean(truths[-state.accuracy.count :]), accuracy()]
            )
        if (state.answers + 1) % CHECK_EVERY == 0 and label is not None:
            truths.append(accuracy())
        return label

    curve = asked_curve(trial, session, answer)
    session.save()
    return dict(default=curve, intervals=intervals, saved=trial.miou(trial.predicted(session.folder)))


def measure(trial: Trial) -> dict[str, Any]:
    return _default_run(trial) | dict(
        margin=asked_curve(trial, trial.session(least_margin), trial.true_answer),
        random=clicked_curve(trial, lambda count: random_places(trial, count)),
        balanced=clicked_curve(trial, lambda count: balanced_places(trial, count)),
        wrong=asked_curve(trial, trial.session(), sometimes_wrong(trial), SHOWN),
    )
