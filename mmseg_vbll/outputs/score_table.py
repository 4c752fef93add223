"""Rank a run's images, and format `scores.csv`."""

from collections.abc import Sequence
from typing import Any

from mmseg_vbll.evaluation.image_scores import MEANINGS, RANKINGS, rankings
from mmseg_vbll.evaluation.label_mistakes import mistake_scores
from mmseg_vbll.files.tables import Table, as_cell, as_text, format_table
from mmseg_vbll.maps import MAPS
from mmseg_vbll.outputs.image_result import ImageRecord

Rows = list[tuple[ImageRecord, dict[str, Any]]]
_FIRST_COLUMNS = (*RANKINGS, "decision", "expected_dice", "dice", "unfamiliar")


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
    ours = {"name", "source", "decision", *MEANINGS, *RANKINGS, *(f"mean_{name}" for name in MAPS)}
    ours |= {f"{score}_{name}" for score in ("share", "expected_dice") for name in classes}
    return [place for place, name in enumerate(table.header) if name not in ours]


def score_table(rows: Rows, classes: Sequence[str], notes: Table | None = None) -> str:
    """`notes` has `name` and then a user's own columns, which go at the end."""
    columns, with_dice = columns_of(rows), any(record.class_dice for record, _ in rows)
    header = ["name", "source", *columns, *(f"share_{name}" for name in classes)]
    header += [f"expected_dice_{name}" for name in classes] * with_dice + (notes.header[1:] if notes else [])
    noted = {row[0].removeprefix("'"): row[1:] for row in notes.rows} if notes else {}
    blank, lines = [""] * (len(notes.header) - 1 if notes else 0), []
    for record, scores in rows:
        shares = {index: share for index, share, _ in record.classes}
        numbers = [*map(scores.get, columns), *(shares.get(index, 0) for index in range(len(classes)))]
        numbers += record.class_dice or [None] * len(classes) * with_dice
        texts = as_text(record.name), as_text(record.source)
        lines.append([*texts, *map(as_cell, numbers), *noted.get(record.name, blank)])
    return format_table(header, lines)
