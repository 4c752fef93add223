"""Read and write CSV files that pass through spreadsheets."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.text_files import MEBIBYTE, parsing, read_text

_MONTHS = re.compile(r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*")
_LIMIT = 1024 * MEBIBYTE
# As many as a spreadsheet has.
_MAX_COLUMNS = 16384
_MAX_TITLE_LINES = 20


def as_text(cell: str) -> str:
    """Put ' before a cell that a spreadsheet would run (=cmd|…), or read as a number or a date (007, 1-2)."""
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


def _find_header(lines: Sequence[str]) -> tuple[int, str]:
    """The index of the first line with the cell `name`, and its delimiter: `;` where `,` is the decimal sign."""
    for index, line in enumerate(lines[:_MAX_TITLE_LINES]):
        delimiter = max(",;\t|", key=line.count)
        if "name" in (cell.strip().strip('"').lower() for cell in line.split(delimiter, _MAX_COLUMNS)):
            return index, delimiter
    return 0, max(",;\t|", key=lines[0].count)


def _rows(path: Path, lines: Sequence[str], start: int, delimiter: str) -> Iterator[list[str]]:
    """The rows from the line `start` that are not blank, without the empty cells at their ends."""
    reader, first = csv.reader(itertools.islice(lines, start, None), delimiter=delimiter), start
    try:
        for row in reader:
            # A quote that is never closed takes in the rows below. `"Big" polyp` takes none, and may stay.
            if start + reader.line_num > first + 1:
                next(csv.reader(lines[first : start + reader.line_num], delimiter=delimiter, strict=True))
            if len(row) > _MAX_COLUMNS:
                raise DataError(f"{path} has {len(row):,} cells on line {first + 1}. Remove that line.")
            while row and not row[-1].strip():
                row.pop()
            if row:
                yield row
            first = start + reader.line_num
    except csv.Error as error:
        raise DataError(
            f'{path} has a " on line {first + 1} that is not closed, or a cell that is too long ({error}). '
            "Correct that line."
        ) from error


@dataclass
class Table:
    """The rows of a CSV file, all as long as its header."""

    header: list[str]
    rows: list[list[str]]
    delimiter: str

    @classmethod
    def read(cls, path: Path) -> "Table":
        """Lines above the header, which has the column `name`, are a title."""
        with parsing(path, "CSV"):
            # The blank line lets an open quote on the last line take in another too.
            lines = [*io.StringIO(read_text(path, _LIMIT)), "\n"]
        start, delimiter = _find_header(lines)
        rows = list(_rows(path, lines, start, delimiter))
        width = max(map(len, rows), default=0)
        if width * len(rows) > 10 * sum(map(len, rows)) + MEBIBYTE:
            raise DataError(f"{path} has a row of {width:,} cells, far more than its others. Remove that row.")
        header, *rows = [row + [""] * (width - len(row)) for row in rows] or [[]]
        return cls(header, rows, delimiter)

    def column(self, name: str) -> list[str] | None:
        """The cells under this heading or, failing that, under the same in another case."""
        headings = [heading.strip() for heading in self.header]
        if name not in headings:
            headings, name = list(map(str.lower, headings)), name.lower()
        if name not in headings:
            return None
        index = headings.index(name)
        return [row[index] for row in self.rows]
