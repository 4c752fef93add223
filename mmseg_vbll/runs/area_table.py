"""areas.csv: each class's share of a run and its number of objects, as an audit corrects them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmseg_vbll.decisions import Shares, estimate_shares
from mmseg_vbll.io.tables import as_cell, as_text, format_table
from mmseg_vbll.runs.folder import RunFolder
from mmseg_vbll.runs.object_audit import Total
from mmseg_vbll.runs.verdicts import Verdict

_SHARES, _GROUND = ("predicted_share", "share", "low", "high"), ("predicted_m2", "area_m2", "low_m2", "high_m2")
_COUNTS = ("predicted_count", "count", "count_low", "count_high", "missed_share")


def audited_shares(run: RunFolder, verdicts: Mapping[str, Verdict]) -> tuple[Shares, float | None]:
    """Each class's share of the run, and the run's area on the ground in square metres, if that is known."""
    table, classes = run.table, run.spec.classes
    with_data = np.flatnonzero(~np.isnan(run.expected_dice()))
    predicted = np.stack([table.numbers(f"share_{name}") for name in classes], 1)[with_data]
    ground = table.numbers("area_m2")[with_data]
    on_ground = not np.isnan(ground).any()
    truth = {table.index[name]: verdict.shares for name, verdict in verdicts.items()}
    # The images with no mask may be the very ones that are far off.
    if any(shares is None for shares in truth.values()):
        truth = {}
    shares = estimate_shares(
        predicted,
        np.searchsorted(with_data, list(truth)),
        np.array(list(truth.values())).reshape(-1, len(classes)),
        ground if on_ground else table.numbers("pixels")[with_data],
    )
    return shares, float(ground.sum()) if on_ground else None


def area_table(
    classes: Sequence[str], shares: Shares, square_metres: float | None, totals: Mapping[str, Total]
) -> str:
    rows: dict[str, dict[str, Any]] = {name: {} for name in (*classes, *totals)}
    for name, values in zip(classes, np.transpose(shares), strict=True):
        rows[name] |= zip((*_SHARES, *_GROUND), (*values, *values * (square_metres or 0)), strict=True)
    for name, total in totals.items():
        counts = total.predicted, total.count, total.low, total.high, total.missed / (total.labelled or math.nan)
        rows[name] |= zip(_COUNTS, counts, strict=True)
    columns = [*_SHARES, *(() if square_metres is None else _GROUND), *(_COUNTS if totals else ())]
    numbers = {name: [row.get(column, math.nan) for column in columns] for name, row in rows.items()}
    cells = ([as_text(name), *("" if math.isnan(n) else as_cell(n) for n in row)] for name, row in numbers.items())
    return format_table(["class", *columns], cells)
