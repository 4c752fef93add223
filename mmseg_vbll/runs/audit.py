"""A run's random audit: what `pick` has drawn, as audit.json stores it, and which labelled images belong to it."""

import hashlib
import itertools
import json
import zlib
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mmseg_vbll.decisions import looks_random
from mmseg_vbll.errors import DataError, format_list
from mmseg_vbll.io.versioned import VersionedJson
from mmseg_vbll.runs.migrations import upgrade_audit
from mmseg_vbll.runs.score_table import ScoreTable

if TYPE_CHECKING:
    from mmseg_vbll.runs.folder import RunFolder

AUDIT = "audit.json"
_JSON = VersionedJson("mmseg-vbll-audit", 2, "a record of audits")
_DRAW = "Draw a sample with `mmseg-vbll pick --for audit`, and label that."
# A sample that the user says is random is doubted only on evidence that is this unlikely.
_CHANCE = 1e-3


def _hash(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def draft_checksum(labels: np.ndarray, classes: int) -> int:
    """A checksum of H×W labels. One of the file would not do, since a labelling tool saves every draft anew."""
    return zlib.crc32(np.minimum(labels, classes).astype("<u2").tobytes())


@dataclass(frozen=True)
class Draw:
    """`names` were drawn with `seed`. `population` and `results` hash the run's names and expected Dice.

    With a `window`, they are the names of the windows that have that side. `objects` is that entry of
    run.json at the time.
    """

    seed: int
    population: str
    names: list[str]
    results: str | None
    window: int | None = None
    objects: dict[str, Any] | None = None

    @classmethod
    def of(cls, seed: int, names: list[str], table: ScoreTable, **fields: Any) -> "Draw":
        scores = itertools.zip_longest(table.columns["name"], table.columns.get("expected_dice", ()))
        return cls(seed, _hash(table.names), names, _hash(sorted(scores)), **fields)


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


def _come_from(labelled: set[str], picked: Collection[str], table: ScoreTable) -> bool:
    """Whether more of the labelled images are among those picked than chance would put there."""
    present = table.index.keys() & picked
    if not (shared := len(present & labelled)):
        return False
    from scipy.stats import hypergeom  # slow to import

    return bool(hypergeom.sf(shared - 1, len(table.names), len(present), len(labelled)) < _CHANCE)


def find_sample(run: "RunFolder", picks: Picks, labelled: set[str], random_sample: bool) -> list[str]:
    """The audit's images, sorted. Refuses labels that may not be of a random sample.

    All that were drawn belong to it, so a missing label cannot take one out. The `labelled` have data, and a label
    of any kind. With `random_sample`, the user has drawn them.
    """
    drawn, scores = set(names_in(picks.drawn_from(run.table))), run.dice_by_name()
    if not random_sample and drawn and (drawn <= labelled or len(labelled & drawn) >= len(labelled - drawn)):
        return sorted(drawn)
    if labelled == scores.keys():
        return sorted(labelled)
    if _come_from(labelled, picks.training, run.table):
        raise DataError(
            f"The labelled images were picked from {run.root} for training, and not at random. {_DRAW}"
        )
    if random_sample:
        # A part of a draw, even of an outdated one, is not a sample that the user drew.
        draws = (set(draw.names) for draw in picks.draws)
        whole = (names for names in draws if labelled <= names or _come_from(labelled, names, run.table))
        sample = labelled.union(*whole) & scores.keys()
        places = [place for place, name in enumerate(scores) if name in sample]
        if not looks_random(list(scores.values()), places, _CHANCE):
            raise DataError(
                f"The labelled images' expected Dice is unlike that of a random sample of {run.root}. {_DRAW}"
            )
        return sorted(sample)
    if not drawn and picks.draws:
        cause = f"The images or the predictions in {run.root} have changed since its sample was drawn"
    else:
        cause = f"`pick` did not draw {format_list(sorted(labelled - drawn))} from {run.root}"
    raise DataError(
        f"{cause}, so the labels support no promise. {_DRAW} "
        "If you drew your images at random from this whole run, add --random-sample."
    )
