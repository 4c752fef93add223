"""CSV files that pass through spreadsheets."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from mmseg_vbll.files.annotations.text import MEBIBYTE, parsing, read_text

_MONTHS = re.compile(r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*")
_LIMIT = 1024 * MEBIBYTE


def as_text(cell: str) -> str:
    """A spreadsheet would run a name such as =cmd|… as a formula, and read 007 or 1-2 as a number or a date."""
    risky = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("'", "\t", "\r"))
    rest = _MONTHS.sub("", cell.lower()).strip("0123456789.,:/-+e% ")
    numeric = (not rest and any(map(str.isdigit, cell))) or cell.lower() in ("true", "false")
    return f"'{cell}" if risky or numeric else cell


def as_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}" if abs(value) < 1e5 else f"{value:.0f}"
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]], delimiter: str = ",") -> str:
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter)
    writer.writerow(header)
    writer.writerows(rows)
    # Without the byte order mark, Excel misreads accents.
    return "\ufeff" + text.getvalue()


@dataclass
class Table:
    """The rows of a CSV file, all as long as its header."""

    header: list[str]
    rows: list[list[str]]
    delimiter: str

    @classmethod
    def read(cls, path: Path, limit: int = _LIMIT) -> "Table":
        """Where the decimal sign is a comma, spreadsheets put semicolons between the cells."""
        with parsing(path, "CSV"):
            text = read_text(path, limit).lstrip()
            delimiter = max(",;\t", key=text.partition("\n")[0].count)
            try:
                lines = [row for row in csv.reader(io.StringIO(text), delimiter=delimiter) if any(row)]
            except csv.Error as error:
                raise ValueError(error) from error
        width = max(map(len, lines), default=0)
        header, *rows = [line + [""] * (width - len(line)) for line in lines] or [[]]
        return cls(header, rows, delimiter)

    def column(self, name: str) -> list[str] | None:
        places = (place for place, own in enumerate(self.header) if own.strip() == name)
        return next(([row[place] for row in self.rows] for place in places), None)
