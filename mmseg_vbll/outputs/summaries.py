"""The files that describe a whole run. Users open them in spreadsheets, so what they add is kept."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmseg_vbll.errors import DataError
from mmseg_vbll.files.annotations.text import parsing
from mmseg_vbll.files.atomic import write_text
from mmseg_vbll.files.tables import Table, format_table
from mmseg_vbll.outputs.edits import Edits, checksum_of
from mmseg_vbll.outputs.score_table import note_columns

SCORES, AREAS, DECISIONS = "scores.csv", "areas.csv", "decisions.js"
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

    def write(self, name: str, text: str) -> None:
        self._keep_if_edited(name)
        write_text(self._root / name, text)
        self.checksums[name] = checksum_of(self._root / name)

    def remove(self, name: str) -> None:
        self._keep_if_edited(name)
        (self._root / name).unlink(missing_ok=True)
        self.checksums.pop(name, None)

    def remove_scores(self, classes: list[str]) -> None:
        """Remove the table, and hold its added columns for `notes`."""
        path = self._root / SCORES
        if not path.is_file():
            return
        try:
            table = Table.read(path)
        except DataError:
            self.remove(SCORES)
            return
        names, places = table.column("name"), note_columns(table, classes)
        if names is not None and places:
            rows = ([name, *(row[place] for place in places)] for name, row in zip(names, table.rows, strict=True))
            write_text(self._root / _NOTES, format_table(["name", *(table.header[p] for p in places)], rows))
        elif names is not None and "pixels" not in table.header and "decision" not in table.header:
            # Version 0.1.0 stored no checksum.
            self.checksums.setdefault(SCORES, checksum_of(path))
        self.remove(SCORES)

    def notes(self) -> Table | None:
        return Table.read(self._root / _NOTES) if (self._root / _NOTES).exists() else None

    def write_scores(self, text: str) -> None:
        self.write(SCORES, text)
        (self._root / _NOTES).unlink(missing_ok=True)

    def write_decisions(self, **content: Any) -> None:
        """What the page shows of decisions. It is a file apart, so that `decide` need not build the page."""
        empty: dict[str, Any] = dict(
            promise=None, warnings=[], accept=[], review=[], audited=[], dice={}, audit=[]
        )
        text = json.dumps(dict(version=1) | empty | content, separators=(",", ":"))
        write_text(self._root / DECISIONS, f"{_SCRIPT_START}{text};\n")

    def read_decisions(self) -> dict[str, Any]:
        path = self._root / DECISIONS
        with parsing(path, "a script of ours"):
            text = path.read_text(encoding="utf-8") if path.exists() else "{}"
            return dict(json.loads(text.removeprefix(_SCRIPT_START).rstrip(";\n")))
