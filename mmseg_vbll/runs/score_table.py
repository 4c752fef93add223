"""Rank a run's images, record their scores, and format `scores.csv`."""

import math
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mmseg_vbll.decisions import is_unfamiliar_run, unfamiliar_threshold
from mmseg_vbll.decisions.sampling import average_ranks
from mmseg_vbll.errors import DataError
from mmseg_vbll.io.tables import Table, as_cell, as_text, format_table
from mmseg_vbll.io.versioned import VersionedJson
from mmseg_vbll.maps import MAPS
from mmseg_vbll.runs.image_files import ImageRecord

SCORES = "scores.csv"
#: The run's own copy of its scores, which decisions are made from.
RECORDED_SCORES = "records.json"
#: A user's columns wait here from the start of a run to its end, which may come after an interruption.
HELD_NOTES = ".notes.csv"
_JSON = VersionedJson(None, 1, "a run's scores", max_bytes=2**32)
#: What each score means, for the page. A higher score means more need of review, except for Dice.
MEANINGS = dict(
    expected_dice="The Dice that the model's own probabilities expect. Low is worse",
    dice="The Dice against the labels: the mean over the classes that occur, without the background",
    unfamiliar="Whether the image is more unusual than nearly all that were held out from training",
    unfamiliarity="The median of the unknown map",
    error_rate="The share of labelled pixels that are predicted wrongly",
    label_mistake="How strongly the model disagrees with one region of the mask, relative to the run",
    expected_error="The expected error rate: the mean of 1 − confidence",
    interior_doubt="The mean of 1 − confidence away from predicted boundaries",
    interior_novelty="The novelty away from predicted boundaries",
    class_doubt="The mean of 1 − confidence, with equal weight for each predicted class",
    relative_std="The standard deviation as a share of the depth",
    region_epistemic="Epistemic uncertainty without thin lines",
    no_data_share="The share of pixels with no data. Every other score leaves them out",
    pixels="The number of pixels that hold data",
    area_m2="Their area on the ground, in square metres",
)
#: Each ranking, and the scores whose ranks it averages. Scores that a run lacks are left out.
#: Where there is an expected Dice, `review_rank` follows that alone.
RANKINGS = dict(
    review_rank=("expected_error", "interior_novelty", "relative_std"),
    label_next_rank=("region_epistemic", "mean_novelty"),
    mistake_rank=("label_mistake",),
)
# The baseline for a pair of classes is this quantile of its disagreements over the images, plus the floor.
_MISTAKE_QUANTILE, _MISTAKE_FLOOR = 0.9, 0.1
_FIRST_COLUMNS = ("name", "source", *RANKINGS, "decision", "verdict", "expected_dice", "dice", "unfamiliar")

#: Each image's record, with its scores and ranks by name.
Rows = list[tuple[ImageRecord, dict[str, Any]]]


def mistake_scores(images: Sequence[Sequence[Sequence[float]]]) -> list[float]:
    """From each image's `disagreements`, its strongest, divided by the baseline for that pair of classes.

    A model that confuses fences with buildings does so in many images, while a label mistake occurs once.
    """
    by_pair: dict[tuple[float, float], np.ndarray] = defaultdict(lambda: np.zeros(len(images)))
    for index, disagreements in enumerate(images):
        for labelled, predicted, strength in disagreements:
            by_pair[labelled, predicted][index] = strength
    scores = np.zeros(len(images))
    for strengths in by_pair.values():
        baseline = _MISTAKE_FLOOR + np.quantile(strengths, _MISTAKE_QUANTILE, method="lower")
        scores = np.maximum(scores, strengths / baseline)
    return scores.tolist()


def rankings(scores: Sequence[Mapping[str, float]]) -> dict[str, list[int]]:
    """Each image's place in each ranking, from 1. Ties keep the given order, and one with no scores is last."""
    present, places = set().union(*scores), {}
    # Only a score that every image with data has can rank them all.
    by_dice = "expected_dice" in present and all(
        "expected_dice" in row for row in scores if "expected_error" in row
    )
    for ranking, names in RANKINGS.items():
        columns = [[row.get(name, -np.inf) for row in scores] for name in names if name in present]
        if ranking == "review_rank" and by_dice:
            columns = [[-row.get("expected_dice", np.inf) for row in scores]]
        if columns:
            order = np.argsort(-np.sum([average_ranks(column) for column in columns], 0), kind="stable")
            places[ranking] = (np.argsort(order) + 1).tolist()
    return places


def ranked_rows(records: Sequence[ImageRecord]) -> Rows:
    """Each record with its ranks and scores, the first to review first."""
    records = sorted(records, key=lambda record: record.name)
    mistakes = mistake_scores([record.disputes for record in records])
    scores = [
        (dict(label_mistake=mistake) if "error_rate" in record.scores else {}) | record.scores
        for record, mistake in zip(records, mistakes, strict=True)
    ]
    places = rankings(scores)
    rows: Rows = [
        (record, {name: ranks[index] for name, ranks in places.items()} | scores[index])
        for index, record in enumerate(records)
    ]
    for record, row in rows:
        row["pixels"] = round(math.prod(record.size) * (1 - row.get("no_data_share", 0)))
        if "mistake_rank" in row and not row.get("label_mistake"):
            row["mistake_rank"] = None
    return sorted(rows, key=lambda row: row[1].get("review_rank", 0))


def mark_unfamiliar(rows: Rows, held_out: Sequence[float]) -> bool:
    """Add `unfamiliar` to the rows, given the held-out images' scores. Returns whether the run as a whole is."""
    scored = [scores for _, scores in rows if "unfamiliarity" in scores]
    if math.isfinite(threshold := unfamiliar_threshold(held_out)):
        for scores in scored:
            scores["unfamiliar"] = scores["unfamiliarity"] > threshold
    return is_unfamiliar_run([scores["unfamiliarity"] for scores in scored], held_out)


def columns_of(rows: Rows) -> list[str]:
    """Every score that any image has. One whose mask is all void, or that has no data, lacks some."""
    longest_first = sorted((scores for _, scores in rows), key=len, reverse=True)
    return _in_order(dict.fromkeys(name for scores in longest_first for name in scores))


def _in_order(columns: Collection[str]) -> list[str]:
    return [name for name in _FIRST_COLUMNS if name in columns] + [n for n in columns if n not in _FIRST_COLUMNS]


def read_notes(root: Path, classes: Sequence[str]) -> Table | None:
    """The names in a run's scores.csv, and the columns that a user has added. None if it cannot be read."""
    ours = {*_FIRST_COLUMNS, *MEANINGS, *(f"mean_{name}" for name in MAPS)}
    ours |= {f"{score}_{name}" for score in ("share", "expected_dice") for name in classes}
    with suppress(DataError):
        table = Table.read(root / (SCORES if (root / SCORES).is_file() else HELD_NOTES))
        if (names := table.column("name")) is not None:
            added = [place for place, heading in enumerate(table.header) if heading not in ours]
            rows = [[name, *(row[place] for place in added)] for name, row in zip(names, table.rows, strict=True)]
            return Table(["name", *(table.header[place] for place in added)], rows, table.delimiter)
    return None


def _as_typed(name: str) -> str:
    """A name as a table holds it, in either Unicode form and with or without stray spaces."""
    return unicodedata.normalize("NFKC", name).encode(errors="backslashreplace").decode().strip()


@dataclass(frozen=True)
class ScoreTable:
    """A run's scores. Each column has a value or None for each image, the first to review first."""

    columns: dict[str, list[Any]]

    @classmethod
    def of(cls, rows: Rows, classes: Sequence[str]) -> "ScoreTable":
        records = [record for record, _ in rows]
        columns: dict[str, list[Any]] = dict(name=[r.name for r in records], source=[r.source for r in records])
        columns |= {name: [scores.get(name) for _, scores in rows] for name in columns_of(rows)}
        shares = [{index: share for index, share, *_ in record.classes} for record in records]
        columns |= {f"share_{name}": [row.get(index, 0) for row in shares] for index, name in enumerate(classes)}
        for index, name in enumerate(classes if any(record.class_dice for record in records) else ()):
            columns[f"expected_dice_{name}"] = [r.class_dice[index] if r.class_dice else None for r in records]
        return cls(columns)

    @classmethod
    def read(cls, path: Path) -> "ScoreTable":
        with _JSON.reading(path) as content:
            return cls(content["columns"])

    @cached_property
    def names(self) -> list[str]:
        """The images' names, sorted."""
        return sorted(self.columns["name"])

    @cached_property
    def index(self) -> dict[str, int]:
        """Each name's place in `names`."""
        return {name: index for index, name in enumerate(self.names)}

    @cached_property
    def _rows_by_name(self) -> np.ndarray:
        return np.argsort([self.index[name] for name in self.columns["name"]])

    def numbers(self, column: str) -> np.ndarray:
        """A column in the order of `names`. True is 1, and a missing value NaN."""
        return np.array(self.columns.get(column, [None] * len(self.names)), float)[self._rows_by_name]

    @cached_property
    def _by_typed_name(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name in self.names:
            for typed in {_as_typed(name), _as_typed(as_text(name))}:
                names.setdefault(typed, []).append(name)
        return names

    def name_for(self, cell: str) -> str | None:
        """The image that a cell of a user's table names, if there is exactly one."""
        if (name := cell.removeprefix("'")) in self.index:
            return name
        alike = self._by_typed_name.get(_as_typed(cell), [])
        return alike[0] if len(alike) == 1 else None

    def as_json(self) -> str:
        return _JSON.dumps(dict(columns=self.columns), indent=None)

    def as_csv(self, notes: Table | None) -> str:
        """`notes` has `name` and then a user's own columns, which go at the end."""
        notes = notes or Table(["name"], [], ",")
        header = _in_order(self.columns)
        cells = [map(as_text if name in ("name", "source") else as_cell, self.columns[name]) for name in header]
        noted, blank = {row[0].removeprefix("'"): row[1:] for row in notes.rows}, [""] * (len(notes.header) - 1)
        rows = ([*row, *noted.get(name, blank)] for name, *row in zip(self.columns["name"], *cells, strict=True))
        return format_table(header + notes.header[1:], rows, notes.delimiter)
