"""`audit.json`: the random samples that `pick` has drawn from a run, and the drafts that it has written."""

import hashlib
import json
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.annotations.text import MEBIBYTE, parsing, read_text

AUDIT = "audit.json"
_FORMAT, _VERSION = "mmseg-vbll-audit", 2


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
    # Version 1 did not record this.
    results: str | None = None

    @classmethod
    def of(cls, seed: int, names: list[str], scores: Mapping[str, float]) -> "Draw":
        return cls(seed, _hash(sorted(scores)), names, _hash(sorted(scores.items())))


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
        with parsing(path, "a record of audits"):
            content = json.loads(read_text(path, 256 * MEBIBYTE))
            if content["format"] != _FORMAT or content["format_version"] > _VERSION:
                raise DataError(f"{path} is of another program, or a newer mmseg-vbll. Move it away, or upgrade.")
            draws, training = [Draw(**draw) for draw in content["draws"]], content["training"]
            # Version 1 did not say which images had drafts, so any may.
            return cls(draws, training, content.get("drafts", {n: [] for n in (*names_in(draws), *training)}))

    def as_json(self) -> str:
        return json.dumps(dict(format=_FORMAT, format_version=_VERSION) | asdict(self), indent=2) + "\n"

    def drawn_from(self, scores: Mapping[str, float]) -> list[Draw]:
        """The draws that are random samples of the run that now has these names and expected Dice."""
        now = Draw.of(0, [], scores) if self.draws else None
        return [
            d for d in self.draws if now and d.population == now.population and d.results in (None, now.results)
        ]
