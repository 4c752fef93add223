"""Simulated teaching sessions that share the features of one pool, and their scores on other images."""

import functools
import secrets
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np

from epistemic import models
from epistemic.data_sets import VOID, DataSet, Example, save, spread
from mmseg_vbll.apis import Inferencer
from mmseg_vbll.apis.teaching.command import open_session
from mmseg_vbll.inference.model_folder import ModelFolder
from mmseg_vbll.io.annotations.answers import Journal
from mmseg_vbll.teaching import encoder
from mmseg_vbll.teaching.asking import Asker, Rule
from mmseg_vbll.teaching.images import Images
from mmseg_vbll.teaching.questions import most_helpful
from mmseg_vbll.teaching.records import Question
from mmseg_vbll.teaching.session import Session
from mmseg_vbll.teaching.simulation import FIRST_CLICKS

POOL_IMAGES, MASKS = 40, 20
Answerer = Callable[[Question], int | None]


def _by_name(examples: Sequence[Example]) -> list[Example]:
    return sorted(examples, key=lambda example: f"{example.name}.png")


@dataclass
class Trial:
    """`first` is a session on the `pool`, whose features every other one borrows."""

    data_set: DataSet
    seed: int
    pool: list[Example]
    test: list[Example]
    first: Session
    test_features: list[encoder.Features]
    scratch: Path

    def session(self, rule: Rule = most_helpful, classes: Sequence[str] | None = None) -> Session:
        """A new one, with classes and no labels."""
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        journal, shared = Journal(folder), self.first.encoder
        journal.set_images(shared.images.root)
        asker = Asker(shared, self.seed, rule)
        session = Session(ModelFolder(folder, "teach"), journal, self.first.model, shared, asker)
        for name in classes or self.data_set.classes:
            session.add_class(name)
        return session

    @functools.cached_property
    def masks(self) -> np.ndarray:
        """The pool's, whose images have one size."""
        return np.stack([example.labels.astype(np.uint8) for example in self.pool])

    def click(self, session: Session, place: Sequence[int]) -> None:
        """Label that image, row and column, unless its mask is void."""
        if (label := int(self.masks[tuple(place)])) != VOID:
            image, row, column = map(int, place)
            session.paint(secrets.token_hex(8), image, label, [(column + 0.5, row + 0.5)], 0.5)

    def places_of(self, label: int, count: int) -> np.ndarray:
        """Random pixels of a class, each from a random image that has it. The first few are always the same."""
        random, images = (
            np.random.default_rng([self.seed, label]),
            np.flatnonzero((self.masks == label).any((1, 2))),
        )
        order = np.resize(random.permutation(images), count) if len(images) else images
        return np.array([(image, *random.choice(np.argwhere(self.masks[image] == label))) for image in order])

    def click_first(self, session: Session) -> None:
        for label in range(len(session.state().classes)):
            for place in self.places_of(label, FIRST_CLICKS):
                self.click(session, place)

    def true_answer(self, question: Question) -> int | None:
        label = int(self.masks[question.image, int(question.y), int(question.x)])
        return None if label == VOID else label

    def shown(self, session: Session) -> list[np.ndarray]:
        """The labels that the page would draw on the test images."""
        knowledge = session.knowledge()
        assert knowledge is not None
        return [knowledge.draw(features, ())[0] for features in self.test_features]

    def predicted(self, folder: Path) -> list[np.ndarray]:
        """The labels that the model in that folder gives them."""
        model = Inferencer(folder / "config.py", folder / "model.pth", scale=1)
        return [model(np.asarray(example.picture))["labels"] for example in self.test]

    def ious(self, predicted: Sequence[np.ndarray], ignored: int = VOID) -> np.ndarray:
        """Each class's IoU in percent over the test images' whole masks. NaN for one that they lack."""
        classes = len(self.data_set.classes)
        pairs = [256 * test.labels.astype(np.intp) + own for test, own in zip(self.test, predicted, strict=True)]
        counts = np.sum([np.bincount(each.ravel(), minlength=256**2) for each in pairs], axis=0).reshape(256, 256)
        counts[ignored] = 0
        counts = counts[:classes, :classes]
        true, hits = counts.sum(1), counts.diagonal()
        return np.where(true > 0, 100 * hits / np.maximum(true + counts.sum(0) - hits, 1), np.nan)

    def miou(self, predicted: Sequence[np.ndarray]) -> float:
        return float(np.nanmean(self.ious(predicted)))


def fitted_on_masks(data_set: DataSet, pool: Sequence[Example], root: Path) -> Path:
    """The folder of `init` and `fit` on 20 of the pool's whole masks."""
    save(spread(pool, MASKS), root / "data")
    return models.frozen(data_set.classes, root).config.parent


@contextmanager
def open_trial(
    data_set: DataSet, seed: int, pool: Sequence[Example], test: Sequence[Example], start_from: Path | None = None
) -> Iterator[Trial]:
    """Every image's features stay in memory, so that a question takes milliseconds."""
    pool, test = _by_name(spread(pool, POOL_IMAGES)), _by_name(test)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(encoder, "_KEPT_BYTES", 2**33))
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        roots = [
            save(examples, scratch / name) / "images" for name, examples in dict(pool=pool, test=test).items()
        ]
        files = [sorted(root.iterdir()) for root in roots]
        first = stack.enter_context(open_session(roots[0], files[0], scratch / "first", start_from, seed))
        for index in range(len(pool)):
            first.encoder.features(index)
        others = encoder.Encoder(Images(roots[1], files[1], first.model), first.model.model, bool(start_from))
        yield Trial(data_set, seed, pool, test, first, list(map(others.features, range(len(test)))), scratch)
