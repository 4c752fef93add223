"""Rank a run's images, and format `scores.csv`."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

from mmseg_vbll.evaluation.image_scores import rankings
from mmseg_vbll.evaluation.label_mistakes import mistake_scores
from mmseg_vbll.outputs.image_result import ImageRecord

_MONTHS = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"


def ranked_rows(records: Sequence[ImageRecord]) -> list[tuple[ImageRecord, dict[str, Any]]]:
    """Each record with its ranks and scores, the first to review first."""
    records = sorted(records, key=lambda record: record.name)
    mistakes = mistake_scores([record.disputes for record in records])
    scores = [
        (dict(label_mistake=mistake) if "error_rate" in record.scores else {}) | record.scores
        for record, mistake in zip(records, mistakes, strict=True)
    ]
    places = rankings(scores)
    rows = [
        (record, {name: ranks[index] for name, ranks in places.items()} | scores[index])
        for index, record in enumerate(records)
    ]
    return sorted(rows, key=lambda row: row[1].get("review_rank", 0))


def columns_of(rows: Sequence[tuple[ImageRecord, dict[str, Any]]]) -> list[str]:
    """Every score that any image has. One whose mask is all void, or that has no data, lacks some."""
    longest_first = sorted((scores for _, scores in rows), key=len, reverse=True)
    return list(dict.fromkeys(name for scores in longest_first for name in scores))


def _as_text(cell: str) -> str:
    """A spreadsheet would run a name such as =cmd|… as a formula, and read 007 or 1-2 as a number or a date."""
    risky = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("'", "\t", "\r"))
    rest = re.sub(_MONTHS, "", cell.lower()).strip("0123456789.,:/-+e% ")
    numeric = (any(map(str.isdigit, cell)) and not rest) or cell.lower() in ("true", "false")
    return f"'{cell}" if risky or numeric else cell


def score_table(rows: Sequence[tuple[ImageRecord, dict[str, Any]]], classes: Sequence[str]) -> str:
    table, columns = io.StringIO(), columns_of(rows)
    writer = csv.writer(table)
    writer.writerow(["name", "source", *columns, *(f"share_{name}" for name in classes)])
    for record, scores in rows:
        shares = {index: share for index, share, _ in record.classes}
        numbers = [*map(scores.get, columns), *(shares.get(index, 0) for index in range(len(classes)))]
        cells = (f"{number:.6g}" if isinstance(number, float) else number for number in numbers)
        writer.writerow([_as_text(record.name), _as_text(record.source), *cells])
    # Without the byte order mark, Excel misreads accents.
    return "\ufeff" + table.getvalue()
