"""Read a finished run back, with no model: its scores, its labels and its images."""

import unicodedata
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from mmseg_vbll.errors import DataError
from mmseg_vbll.files.decoding import decode
from mmseg_vbll.files.image_format import ImageFormat
from mmseg_vbll.files.run_folders import read_run
from mmseg_vbll.files.tables import Table, as_text, format_table
from mmseg_vbll.outputs.edits import checksum_of
from mmseg_vbll.outputs.image_writer import has_only_tiffs
from mmseg_vbll.outputs.run_files import FORMAT_VERSION, RunFiles
from mmseg_vbll.outputs.summaries import SCORES

_RESTORE = "Run `mmseg-vbll predict` again to restore it. Finished images are reused, and your own columns kept."
_WORDS = {"": "nan", "true": "1", "false": "0"}


def check_is_run(root: Path) -> None:
    if not read_run(root):
        raise DataError(f"{root} has no run.json of ours. Give the folder that `mmseg-vbll predict --out` wrote.")


def _as_typed(name: str) -> str:
    """A name as a table holds it, in either Unicode form and with or without stray spaces."""
    return unicodedata.normalize("NFC", name).encode(errors="backslashreplace").decode().strip()


class FinishedRun:
    """`names` are sorted, and every array follows them, whatever order a spreadsheet left the table in."""

    def __init__(self, root: Path) -> None:
        self.root, self.files = root, RunFiles(root, read_run(root))
        self.about = about = self.files.run
        if about["format_version"] > FORMAT_VERSION:
            raise DataError(f"{root} holds a run of a newer mmseg-vbll. Upgrade mmseg-vbll.")
        if not about.get("complete"):
            raise DataError(f"The run in {root} is not finished. Run `mmseg-vbll predict` again to finish it.")
        if not about["classes"]:
            raise DataError(f"{root} holds depth maps. Give a run of a model that predicts classes.")
        self.classes: list[str] = about["classes"]
        self._path = path = root / SCORES
        if not path.is_file():
            raise DataError(f"{path} is missing. {_RESTORE}")
        self._table = Table.read(path)
        found = [self.name_for(cell) for cell in self._cells("name")]
        self.names: list[str] = sorted(name for name in set(found) if name is not None)
        if not len(found) == len(self.names) == about["images"]:
            raise DataError(f"{path} no longer has one row for each of the {about['images']:,} images. {_RESTORE}")
        self.index = {name: index for index, name in enumerate(self.names)}
        self._index_of_row = np.array([self.index[name] for name in found if name is not None], int)

    @cached_property
    def _by_typed_name(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in self.about["sources"]:
            for typed in {_as_typed(name), _as_typed(as_text(name))}:
                found.setdefault(typed, []).append(name)
        return found

    def name_for(self, cell: str) -> str | None:
        """The image that a table's cell names."""
        if (name := cell.removeprefix("'")) in self.about["sources"]:
            return name
        alike = self._by_typed_name.get(_as_typed(cell), [])
        return alike[0] if len(alike) == 1 else None

    def _cells(self, column: str) -> list[str]:
        if (cells := self._table.column(column)) is None:
            raise DataError(f"{self._path} has no column {column}. {_RESTORE}")
        return cells

    def has(self, column: str) -> bool:
        return column in map(str.strip, self._table.header)

    def numbers(self, column: str) -> np.ndarray:
        """Each image's value. True is 1, and an empty cell NaN."""
        cells, values = self._cells(column), np.empty(len(self.names))
        try:
            values[self._index_of_row] = [float(_WORDS.get(c.strip().lower(), c).replace(",", ".")) for c in cells]
        except ValueError as error:
            raise DataError(f"The column {column} of {self._path} has changed ({error}). {_RESTORE}") from error
        return values

    def expected_dice(self) -> np.ndarray:
        """NaN for an image with no data."""
        values = self.numbers("expected_dice") if self.has("expected_dice") else np.full(len(self.names), np.nan)
        if self.has("expected_error") and (np.isnan(values) & ~np.isnan(self.numbers("expected_error"))).any():
            raise DataError(
                f"{self._path} lacks the expected Dice of some images, as a run of version 0.1.0 does. "
                "Run `mmseg-vbll predict` again with --overwrite."
            )
        if ((values < 0) | (values > 1)).any():
            raise DataError(f"The column expected_dice of {self._path} has values outside 0 to 1. {_RESTORE}")
        return values

    def source(self, name: str) -> Path:
        return Path(self.about["sources"][name])

    def picture(self, name: str) -> np.ndarray:
        """The image as H×W×3 RGB bytes."""
        source, image_format = self.source(name), ImageFormat(**self.about.get("image_format", {}))
        if not source.is_file():
            raise DataError(f"{source} is gone. Put it back, or predict on the images where they are now.")
        return image_format.picture(image_format.read(decode(source), source))

    def labels(self, name: str) -> np.ndarray:
        """The H×W predicted class indices, with K where there is no data."""
        path, record = self.files.path("labels", name), self.files.read_record(name)
        if record and has_only_tiffs(record.size):
            raise DataError(
                f"{self.source(name)} is too large to export or to compare with a mask. Mark it on the review "
                "page, or cut it into tiles, as gdal_retile.py does, and predict on those."
            )
        if not path.is_file():
            raise DataError(f"{path} is missing. Run `mmseg-vbll predict` again, with `labels` among --write.")
        if record and record.labels_checksum not in (None, checksum_of(path)):
            raise DataError(
                f"{path} has been edited, so it is no longer the prediction. Move it to a folder of your own "
                "labels, and run `mmseg-vbll predict` again."
            )
        saved = np.atleast_3d(decode(path).values)
        labels = np.full(saved.shape[:2], len(self.classes), np.int16)
        for label, value in enumerate(self.about["label_values"]):
            labels[(saved == value).all(2)] = label
        return labels

    def write_columns(self, columns: Mapping[str, Sequence[str]], after: str) -> None:
        """Set these columns of the table. New ones go `after` the named one, and the rest stays as it is."""
        table, order = self._table, self._index_of_row.tolist()
        for column, cells in reversed(list(columns.items())):
            header = list(map(str.strip, table.header))
            place = header.index(column) if column in header else header.index(after) + 1
            span = slice(place, place + (column in header))
            table.header[span] = [column]
            for row, index in zip(table.rows, order, strict=True):
                row[span] = [cells[index]]
        self.files.summaries.write(SCORES, format_table(table.header, table.rows, table.delimiter))
