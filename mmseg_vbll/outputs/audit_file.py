"""`audit.json`: the random samples that `pick` has drawn from a run, and the images it chose for training."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from mmseg_vbll.errors import DataError
from mmseg_vbll.files.annotations.text import MEBIBYTE, parsing, read_text
from mmseg_vbll.files.atomic import write_text

AUDIT = "audit.json"
_FORMAT, _VERSION = "mmseg-vbll-audit", 1


@dataclass(frozen=True)
class Draw:
    """`names` were drawn with `seed`, from the images whose `hash_of_names` is `population`."""

    seed: int
    population: str
    names: list[str]


def hash_of_names(names: Iterable[str]) -> str:
    return hashlib.sha256(json.dumps(sorted(names)).encode()).hexdigest()[:16]


def read_picks(root: Path) -> tuple[list[Draw], list[str]]:
    """The draws, and the names that were chosen for training."""
    path = root / AUDIT
    if not path.exists():
        return [], []
    with parsing(path, "a record of audits"):
        content = json.loads(read_text(path, 256 * MEBIBYTE))
        if content["format"] != _FORMAT or content["format_version"] > _VERSION:
            raise DataError(f"{path} is of another program, or a newer mmseg-vbll. Move it away, or upgrade.")
        draws = [Draw(int(d["seed"]), d["population"], list(map(str, d["names"]))) for d in content["draws"]]
        return draws, list(map(str, content.get("training", ())))


def read_draws(root: Path) -> list[Draw]:
    return read_picks(root)[0]


def drawn_from(draws: Iterable[Draw], names: Iterable[str]) -> list[Draw]:
    """The draws that are random samples of these images. A run may have gained or lost some since."""
    population = hash_of_names(names)
    return [draw for draw in draws if draw.population == population]


def names_in(draws: Iterable[Draw]) -> list[str]:
    return list(dict.fromkeys(name for draw in draws for name in draw.names))


def write_picks(root: Path, draws: Iterable[Draw], training: Iterable[str]) -> None:
    content = dict(format=_FORMAT, format_version=_VERSION, draws=list(map(dataclasses.asdict, draws)))
    write_text(root / AUDIT, json.dumps(content | dict(training=sorted({*training})), indent=2) + "\n")
