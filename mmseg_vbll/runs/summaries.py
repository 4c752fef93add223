"""The files that describe a whole run. Users open them in spreadsheets, so what they add is kept."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.annotations.text import parsing
from mmseg_vbll.io.atomic import write_text
from mmseg_vbll.io.tables import Table, format_table
from mmseg_vbll.runs.edits import Edits, checksum_of
from mmseg_vbll.runs.page import upgraded_page
from mmseg_vbll.runs.score_table import RECORDED_SCORES, ScoreTable, note_columns

SCORES, AREAS, DECISIONS, PAGE = "scores.csv", "areas.csv", "decisions.js", "index.html"
_SCRIPT_START = "document.currentScript.content = "
# A user's columns wait here from the start of a run to its end, which may come after an interruption.
_NOTES = ".notes.csv"


class Summaries:
    """`checksums` has those of the files as they were written, by name. Store it in run.json."""

    def __init__(self, root: Path, edits: Edits, checksums: Mapping[str, int | None]) -> None:
        self._root, self._edits, self.checksums = root, edits, dict(checksums)

    def _keep_if_edited(self, name: str) -> None:
        if checksum_of(self._root / name) not in (None, self.checksums.get(name)):
            self._edits.keep(self._root / name)

    def write(self, name: str, text: str, folder: Path | None = None) -> None:
        """`folder` is where the file waits, if it replaces the run's own later."""
        self._keep_if_edited(name)
        write_text(path := (folder or self._root) / name, text)
        self.checksums[name] = checksum_of(path)

    def remove(self, name: str) -> None:
        self._keep_if_edited(name)
        (self._root / name).unlink(missing_ok=True)
        self.checksums.pop(name, None)

    def notes(self, classes: Sequence[str]) -> Table | None:
        """The names in the user's table, and the columns that they have added. An unreadable table has none."""
        with suppress(DataError):
            table = Table.read(self._root / (SCORES if (self._root / SCORES).is_file() else _NOTES))
            if (names := table.column("name")) is not None:
                places = note_columns(table, classes)
                rows = [[name, *(row[p] for p in places)] for name, row in zip(names, table.rows, strict=True)]
                return Table(["name", *(table.header[place] for place in places)], rows, table.delimiter)
        return None

    def remove_scores(self, classes: Sequence[str]) -> None:
        """Remove the table, and hold its added columns for `notes`."""
        if (notes := self.notes(classes)) and notes.header[1:]:
            write_text(self._root / _NOTES, format_table(notes.header, notes.rows))
        elif not self.checksums:
            # The first release stored no checksum.
            self.checksums[SCORES] = checksum_of(self._root / SCORES)
        self.remove(SCORES)

    def write_scores(self, table: ScoreTable, classes: Sequence[str]) -> None:
        write_text(self._root / RECORDED_SCORES, table.as_json())
        self.write(SCORES, table.as_csv(self.notes(classes)))
        (self._root / _NOTES).unlink(missing_ok=True)

    def write_decisions(self, folder: Path, **content: Any) -> None:
        """What the page shows of decisions. It is a file apart, so that `decide` need not build the page."""
        empty: dict[str, Any] = dict(
            promise=None, warnings=[], accept=[], review=[], audited=[], dice={}, audit=[]
        )
        text = json.dumps(dict(version=1) | empty | content, separators=(",", ":"))
        write_text(folder / DECISIONS, f"{_SCRIPT_START}{text};\n")

    def upgrade_page(self, folder: Path) -> None:
        """Write the page into `folder` with this release's scripts, which an earlier run's lacks."""
        if (page := self._root / PAGE).is_file():
            write_text(folder / PAGE, upgraded_page(page.read_text(encoding="utf-8")))

    def read_decisions(self) -> dict[str, Any]:
        path = self._root / DECISIONS
        with parsing(path, "a script of ours"):
            text = path.read_text(encoding="utf-8") if path.exists() else "{}"
            return dict(json.loads(text.removeprefix(_SCRIPT_START).rstrip(";\n")))
