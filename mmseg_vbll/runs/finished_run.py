"""Read a finished run back, with no model: its scores, its labels and its images."""

import unicodedata
from functools import cached_property
from pathlib import Path

import numpy as np

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.atomic import finish_replacing
from mmseg_vbll.io.decoding import decode
from mmseg_vbll.io.image_format import ImageFormat
from mmseg_vbll.io.listing import read_run
from mmseg_vbll.io.tables import as_text
from mmseg_vbll.runs.edits import checksum_of
from mmseg_vbll.runs.image_writer import has_only_tiffs
from mmseg_vbll.runs.migrations import background_of_run, scores_of_earlier_run
from mmseg_vbll.runs.run_files import FORMAT_VERSION, RunFiles, scored_background
from mmseg_vbll.runs.score_table import RECORDED_SCORES, ScoreTable


def check_is_run(root: Path) -> None:
    finish_replacing(root)
    if not read_run(root):
        raise DataError(f"{root} has no run.json of ours. Give the folder that `mmseg-vbll predict --out` wrote.")


def _as_typed(name: str) -> str:
    """A name as a table holds it, in either Unicode form and with or without stray spaces."""
    return unicodedata.normalize("NFKC", name).encode(errors="backslashreplace").decode().strip()


class FinishedRun:
    """`names` are sorted, and every array follows them. Nothing comes from scores.csv, which users edit.

    Attributes:
        background: the class that Dice leaves out.
        rescored: whether the run's own expected Dice left out another.
    """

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
        self.background = background_of_run(about)
        self.rescored = self.background != scored_background(about)
        recorded = root / RECORDED_SCORES
        self.table = ScoreTable.read(recorded) if recorded.is_file() else scores_of_earlier_run(self.files)
        self.names: list[str] = sorted(self.table.columns["name"])
        self.index = {name: index for index, name in enumerate(self.names)}
        self._rows = np.argsort([self.index[name] for name in self.table.columns["name"]])

    @cached_property
    def _by_typed_name(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in self.names:
            for typed in {_as_typed(name), _as_typed(as_text(name))}:
                found.setdefault(typed, []).append(name)
        return found

    def name_for(self, cell: str) -> str | None:
        """The image that a table's cell names."""
        if (name := cell.removeprefix("'")) in self.index:
            return name
        alike = self._by_typed_name.get(_as_typed(cell), [])
        return alike[0] if len(alike) == 1 else None

    def has(self, column: str) -> bool:
        return column in self.table.columns

    def numbers(self, column: str) -> np.ndarray:
        """Each image's value. True is 1, and a missing value NaN."""
        return np.array(self.table.columns.get(column, [None] * len(self.names)), float)[self._rows]

    def expected_dice(self) -> np.ndarray:
        """NaN for an image with no data."""
        values = self.numbers("expected_dice")
        if (np.isnan(values) & ~np.isnan(self.numbers("expected_error"))).any():
            raise DataError(
                f"{self.root} lacks the expected Dice of some images, as the first release's runs do. "
                "Run `mmseg-vbll predict` again with --overwrite."
            )
        # Only runs of two classes are ever rescored.
        return self.numbers(f"expected_dice_{self.classes[0]}") if self.rescored else values

    def source(self, name: str) -> Path:
        # Earlier hooks stored paths relative to where training ran, which is usually above the run.
        stored = Path(self.about["sources"][name])
        places = () if stored.is_absolute() else (base / stored for base in (Path(), *self.root.resolve().parents))
        return next(filter(Path.exists, places), stored)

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
        for label, value in enumerate(self.about.get("label_values", range(len(self.classes)))):
            labels[(saved == value).all(2)] = label
        return labels
