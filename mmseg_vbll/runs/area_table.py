"""Format `areas.csv`."""

import math
from collections.abc import Sequence

from mmseg_vbll.decisions import Shares
from mmseg_vbll.io.tables import as_cell, as_text, format_table


def area_table(classes: Sequence[str], shares: Shares, square_metres: float | None) -> str:
    """`square_metres` is the whole run's area on the ground, if that is known."""
    header, columns = ["class", "predicted_share", "share", "low", "high"], list(shares)
    if square_metres is not None:
        header += ["predicted_m2", "area_m2", "low_m2", "high_m2"]
        columns += [values * square_metres for values in shares]
    cells = (
        [as_cell(None if math.isnan(value) else value) for value in row] for row in zip(*columns, strict=True)
    )
    return format_table(header, ([as_text(name), *row] for name, row in zip(classes, cells, strict=True)))
