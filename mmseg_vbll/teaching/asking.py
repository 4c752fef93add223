"""Draw the next question: a check at a random pixel, an unfamiliar pixel, or the most helpful one."""

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mmseg_vbll.errors import DataError
from mmseg_vbll.teaching.accuracy import CHECK_EVERY
from mmseg_vbll.teaching.encoder import Encoder
from mmseg_vbll.teaching.knowledge import Knowledge
from mmseg_vbll.teaching.learner import Learner
from mmseg_vbll.teaching.questions import most_helpful, most_unfamiliar

#: A part's id, and a row and a column in it.
Place = tuple[int, int, int]
#: Takes the arguments of `most_helpful`.
Rule = Callable[[Learner, Tensor, Tensor, torch.Generator], int]

_UNFAMILIAR_EVERY = 2 * CHECK_EVERY
_CANDIDATES = 4096
# A place times this is a number of its own.
_AS_NUMBER = np.array([2**40, 2**20, 1], np.int64)
# A scene may hold little data, and a check must not keep the user waiting.
_CHECK_TRIES = 64


@dataclass
class Asked:
    """A question.

    Attributes:
        place: its pixel.
        kind: 'helpful', 'unfamiliar' or 'check'.
        guess: for a check, the class that the model predicted when it was drawn.
        check: its number among the checks.
    """

    place: Place
    kind: str
    guess: int | None = None
    check: int | None = None


class Asker:
    """One thread may use it at a time. With no `seed`, the checks differ from those of every earlier session."""

    def __init__(self, encoder: Encoder, seed: int | list[int] | None, rule: Rule = most_helpful) -> None:
        self._encoder, self._rule = encoder, rule
        self._random, self._check_random = np.random.default_rng(seed).spawn(2)
        areas = np.array([math.prod(part.size) for part in encoder.images.parts])
        self._shares = areas / areas.sum()
        self._next_check = self._random_place()

    def _random_place(self) -> Place:
        """Any pixel of the folder, with equal chances. Its part is encoded next, if it is still waiting."""
        index = int(self._check_random.choice(len(self._shares), p=self._shares))
        row, column = self._check_random.integers(self._encoder.images.parts[index].size).tolist()
        self._encoder.hurry([index])
        return index, row, column

    def _check(self, learner: Learner) -> Asked | None:
        """Only a lack of data turns a pixel down. It may have a label, and its part may still be waiting."""
        for _ in range(_CHECK_TRIES):
            (index, row, column), self._next_check = self._next_check, self._random_place()
            with suppress(DataError):
                valid = self._encoder.images.read(index).valid
                if valid is None or valid[row, column]:
                    logits = learner.logits(self._encoder.features(index).at(np.array([[row, column]])))
                    return Asked((index, row, column), "check", int(logits.argmax()))
        return None

    def ask(self, knowledge: Knowledge, number: int, answered: Collection[Place]) -> Asked | None:
        """The question with that `number`, counted from 1. None if every candidate is among the `answered`."""
        if number % CHECK_EVERY == 0 and (check := self._check(knowledge.learner)):
            return check
        rows, places = self._encoder.candidates(_CANDIDATES, self._random)
        images, taken = self._encoder.images, np.array([*answered], int).reshape(-1, 3)
        unreadable = [index for file in images.unreadable for index in images.parts_of.get(file, ())]
        free = ~np.isin(places[:, 0], unreadable) & ~np.isin(places @ _AS_NUMBER, taken @ _AS_NUMBER)
        if not free.any():
            return None
        rows, places, widths = rows[torch.from_numpy(free)], places[free], self._encoder.widths
        # Early in each cycle, since a class that is missing spoils the other questions.
        if number % _UNFAMILIAR_EVERY == 3 and len(knowledge.known):
            seen = torch.cat([knowledge.known, widths.unit_tokens(knowledge.skipped)])
            chosen, kind = most_unfamiliar(widths.unit_tokens(rows), seen), "unfamiliar"
        else:
            generator = torch.Generator().manual_seed(int(self._random.integers(2**32)))
            chosen, kind = self._rule(knowledge.learner, rows, knowledge.skipped, generator), "helpful"
        index, row, column = places[chosen].tolist()
        return Asked((index, row, column), kind)
