"""`audit.json`: the random samples that `pick` has drawn from a run, and the drafts that it has written."""

import hashlib
import itertools
import json
import zlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from mmseg_vbll.io.versioned import VersionedJson
from mmseg_vbll.runs.migrations import upgrade_audit
from mmseg_vbll.runs.score_table import ScoreTable

AUDIT = "audit.json"
_JSON = VersionedJson("mmseg-vbll-audit", 2, "a record of audits")


def _hash(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def draft_checksum(labels: np.ndarray, classes: int) -> int:
    """Of the pixels, and not of a file, since a labelling tool saves every draft anew."""
    return zlib.crc32(np.minimum(labels, classes).astype("<u2").tobytes())


@dataclass(frozen=True)
class Draw:
    """`names` were drawn with `seed`. `population` and `results` hash the run's names and expected Dice."""

    seed: int
    population: str
    names: list[str]
    results: str | None

    @classmethod
    def of(cls, seed: int, names: list[str], table: ScoreTable) -> "Draw":
        scores = itertools.zip_longest(table.columns["name"], table.columns.get("expected_dice", ()))
        return cls(seed, _hash(table.names), names, _hash(sorted(scores)))


def names_in(draws: Iterable[Draw]) -> list[str]:
    return list(dict.fromkeys(name for draw in draws for name in draw.names))


@dataclass
class Picks:
    """What `pick` has chosen.

    Attributes:
        draws: the random samples, also of what the run held earlier.
        training: the names that were chosen for training.
        drafts: for each image that has been exported, the `draft_checksum` of each of its drafts.
    """

    draws: list[Draw] = field(default_factory=list)
    training: list[str] = field(default_factory=list)
    drafts: dict[str, list[int]] = field(default_factory=dict)

    @classmethod
    def read(cls, root: Path) -> "Picks":
        if not (path := root / AUDIT).exists():
            return cls()
        with _JSON.reading(path) as stored:
            content = upgrade_audit(stored)
            return cls([Draw(**draw) for draw in content["draws"]], content["training"], content["drafts"])

    def as_json(self) -> str:
        return _JSON.dumps(asdict(self))

    def drawn_from(self, table: ScoreTable) -> list[Draw]:
        """The draws that are random samples of the run as it is now, with these names and expected Dice."""
        if not self.draws:
            return []
        now = Draw.of(0, [], table)
        return [
            draw
            for draw in self.draws
            if draw.population == now.population and draw.results in (None, now.results)
        ]
