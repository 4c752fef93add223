"""Rank a run's images, record their scores, and format `scores.csv`."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.annotations.text import parsing
from mmseg_vbll.io.tables import Table, as_cell, as_text, format_table
from mmseg_vbll.maps import MAPS
from mmseg_vbll.runs.image_result import ImageRecord
from mmseg_vbll.runs.image_scores import MEANINGS, RANKINGS, rankings
from mmseg_vbll.runs.label_mistakes import mistake_scores

Rows = list[tuple[ImageRecord, dict[str, Any]]]
#: The run's own copy of its scores, which decisions are made from.
RECORDED_SCORES = "records.json"
_VERSION = 1
_FIRST_COLUMNS = ("name", "source", *RANKINGS, "decision", "verdict", "expected_dice", "dice", "unfamiliar")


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
    for record, own in rows:
        own["pixels"] = round(record.size[0] * record.size[1] * (1 - own.get("no_data_share", 0)))
        if "mistake_rank" in own and not own.get("label_mistake"):
            own["mistake_rank"] = None
    return sorted(rows, key=lambda row: row[1].get("review_rank", 0))


def columns_of(rows: Rows) -> list[str]:
    """Every score that any image has. One whose mask is all void, or that has no data, lacks some."""
    longest_first = sorted((scores for _, scores in rows), key=len, reverse=True)
    found = dict.fromkeys(name for scores in longest_first for name in scores)
    return list({name: None for name in _FIRST_COLUMNS if name in found} | found)


def note_columns(table: Table, classes: Sequence[str]) -> list[int]:
    """The places of the columns that a user has added."""
    ours = {"name", "source", "decision", "verdict", *MEANINGS, *RANKINGS, *(f"mean_{name}" for name in MAPS)}
    ours |= {f"{score}_{name}" for score in ("share", "expected_dice") for name in classes}
    return [place for place, name in enumerate(table.header) if name not in ours]


@dataclass(frozen=True)
class ScoreTable:
    """Each column has a value for each image, or None. The image to review first comes first."""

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
        with parsing(path, "a run's scores"):
            content = json.loads(path.read_bytes())
            if content["format_version"] > _VERSION:
                raise DataError(f"{path} is from a newer mmseg-vbll. Upgrade mmseg-vbll.")
            return cls(content["columns"])

    def expected_dice(self) -> dict[str, Any]:
        """By the image's name."""
        return dict(itertools.zip_longest(self.columns["name"], self.columns.get("expected_dice", ())))

    def as_json(self) -> str:
        return json.dumps(dict(format_version=_VERSION, columns=self.columns), separators=(",", ":"))

    def as_csv(self, notes: Table | None) -> str:
        """`notes` has `name` and then a user's own columns, which go at the end."""
        notes = notes or Table(["name"], [], ",")
        header = list({name: None for name in _FIRST_COLUMNS if name in self.columns} | self.columns)
        cells = [map(as_text if name in ("name", "source") else as_cell, self.columns[name]) for name in header]
        noted, blank = {row[0].removeprefix("'"): row[1:] for row in notes.rows}, [""] * (len(notes.header) - 1)
        rows = ([*row, *noted.get(name, blank)] for name, *row in zip(self.columns["name"], *cells, strict=True))
        return format_table(header + notes.header[1:], rows, notes.delimiter)
