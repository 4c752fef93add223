"""A run's folder: `predict` and UncertaintyMapHook write it, and `pick` and `decide` read it with no model."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.atomic import atomic_write, finish_replacing, lock_folder, write_text
from mmseg_vbll.io.decoding import decode
from mmseg_vbll.io.listing import read_run
from mmseg_vbll.objects.finding import Box, FoundObject
from mmseg_vbll.runs import migrations
from mmseg_vbll.runs.audit import Picks, names_in
from mmseg_vbll.runs.block import MetricState
from mmseg_vbll.runs.drawing import is_tiny, run_limits
from mmseg_vbll.runs.edits import Edits, checksum_of
from mmseg_vbll.runs.image_files import GEOTIFF, TILES, ImageFiles, ImageRecord, has_only_tiffs
from mmseg_vbll.runs.image_writer import ImageWriter, RunImage
from mmseg_vbll.runs.object_tables import write_object_files
from mmseg_vbll.runs.page import PAGE, describe_images, describe_objects, render_page, write_decisions
from mmseg_vbll.runs.rule import Rule
from mmseg_vbll.runs.score_table import (
    HELD_NOTES,
    RECORDED_SCORES,
    SCORES,
    ScoreTable,
    mark_unfamiliar,
    ranked_rows,
    read_notes,
)
from mmseg_vbll.runs.spec import RUN_JSON, RunSpec
from mmseg_vbll.version import __version__

AREAS, METRICS = "areas.csv", "metrics.json"
_UNFAMILIAR = (
    "These images as a whole are unlike those that the model learned from, so its results may be worse than their "
    "scores say. Audit a sample before you use them."
)


@dataclass(frozen=True)
class RunOutcome:
    """What `RunFolder.finish` found.

    Attributes:
        warning: a sentence, if the run as a whole is unlike the training data.
        accepted: with a rule, how many images it accepts.
        promise: with a rule, what holds of those. None if there is a warning.
        objects: how many each class has, by its name, if the run has objects.
    """

    warning: str | None
    accepted: int | None = None
    promise: str | None = None
    objects: dict[str, int] = field(default_factory=dict)


class RunFolder:
    """The files of one run.

    To write one, `continuing.claim` the folder, use a `writer` for each image, call `write_panel` for each once
    all are known, and `finish`. To read a finished one, `open` it.

    Attributes:
        stored: the content of run.json, which `save` writes.
        checksums: of the summaries as they were written, by name, to tell whether a user has edited them.
        edits: keeps a copy of each edited file before it is replaced.
        rescored: whether the stored expected Dice left out another class than `spec.background`.
        whole: itself, or for a WindowedRun the run that it is a view of.
    """

    def __init__(self, root: Path, spec: RunSpec) -> None:
        self.root, self.spec = root, spec
        self.stored: dict[str, Any] = dict(format_version=1, package_version=__version__) | spec.as_stored()
        self.checksums: dict[str, int | None] = {}
        self.edits = Edits(root)
        self.rescored = False
        self.whole = self
        #: The finished image's record, and its objects. The last one's are kept.
        self.record, self.objects = lru_cache(1)(self._read_record), lru_cache(1)(self._read_objects)

    def files(self, name: str) -> ImageFiles:
        return ImageFiles(self.root, name)

    # Writing

    def save(self, folder: Path | None = None, **entries: Any) -> None:
        """Add entries to run.json. `folder` is where the file waits, if it replaces the run's own later."""
        self.stored |= entries | dict(checksums=self.checksums)
        write_text((folder or self.root) / "run.json", RUN_JSON.dumps(self.stored))

    def writer(self, name: str, image: RunImage) -> ImageWriter:
        """Use as `with run.writer(name, image) as writer:`, and `writer.add` each block."""
        return ImageWriter(self.spec, self.files(name), image)

    def limits_for(self, records: Sequence[ImageRecord]) -> dict[str, float]:
        """The limits of the colour scales. A continued run keeps those that its panels were drawn with."""
        return run_limits(record.peaks for record in records) | self.stored.get("limits", {})

    def write_panel(self, name: str, limits: Mapping[str, float]) -> None:
        """Draw the panel of an image that `awaits_panel`. Safe in several threads."""
        from mmseg_vbll.runs.panel import draw_panel, encode_png, with_palette  # matplotlib is slow to import

        path = self.files(name).path
        with np.load(path("panels", TILES)) as tiles:
            image, spec = tiles["image"], self.spec
            panel = draw_panel(image, tiles, spec.classes, spec.palette, limits, spec.raw_posterior)
        pixels, palette = with_palette(panel) if is_tiny(image.shape) else (panel, None)
        with atomic_write(path("panels")) as file:
            file.write(encode_png(pixels, palette))
        path("panels", TILES).unlink()

    def metric_state(self, records: Sequence[ImageRecord]) -> MetricState:
        """The sum of these images' stored metric states."""
        total: MetricState = {}
        for record in records:
            self.files(record.name).add_metric_state_to(total)
        return migrations.without_partial_maps(total, records)

    def _keep_if_edited(self, name: str) -> None:
        if checksum_of(self.root / name) not in (None, self.checksums.get(name)):
            self.edits.keep(self.root / name)

    def write_summary(self, name: str, text: str | Iterable[str], folder: Path | None = None) -> None:
        """Write a file that users may edit, such as the table. `folder` is as for `save`."""
        self._keep_if_edited(name)
        write_text(path := (folder or self.root) / name, text)
        self.checksums[name] = checksum_of(path)

    def remove_summary(self, name: str) -> None:
        self._keep_if_edited(name)
        (self.root / name).unlink(missing_ok=True)
        self.checksums.pop(name, None)

    def write_scores(self, table: ScoreTable, folder: Path | None = None) -> None:
        """Write scores.csv, with the columns that a user has added to the present one."""
        self.write_summary(SCORES, table.as_csv(read_notes(self.root, self.spec.classes)), folder)

    def finish(
        self,
        records: Sequence[ImageRecord],
        failed: Mapping[str, str],
        limits: Mapping[str, float],
        metrics: Mapping[str, Any] | None = None,
        rule: Rule | None = None,
    ) -> RunOutcome:
        """Write any metrics, the table and the page, and mark the run complete."""
        spec, rows = self.spec, ranked_rows(records)
        if metrics is not None:
            write_text(self.root / METRICS, json.dumps(metrics, indent=2, allow_nan=False) + "\n")
        warning = _UNFAMILIAR if mark_unfamiliar(rows, spec.held_out.unfamiliarity) else None
        promise = rule.promise if rule and not warning else None
        decided: dict[str, list[str]] = dict(accept=[], review=[])
        if rule:
            for record, scores in rows:
                scores["decision"] = "review" if warning else rule.decision(scores)
                decided[scores["decision"]].append(record.name)

        self.table = ScoreTable.of(rows, spec.classes)
        write_text(self.root / RECORDED_SCORES, self.table.as_json())
        self.write_scores(self.table)
        (self.root / HELD_NOTES).unlink(missing_ok=True)
        objects = write_object_files(self) if spec.objects else {}
        audit = names_in(Picks.read(self.root).drawn_from(self.table))
        write_decisions(self.root, audit=audit, promise=promise, **decided)
        page = describe_images(rows) | dict(
            # The marks stay through a rerun that gives the same predictions, such as one with labels.
            id=spec.model or spec.settings.get("checkpoint") or "",
            outputs=spec.outputs,
            rawPosterior=spec.raw_posterior,
            warning=warning,
            failed=list(failed.values()),
            metrics=metrics,
        )
        if spec.objects:
            page["objects"] = describe_objects(rows, self.objects, spec.object_names)
        write_text(self.root / PAGE, render_page(page, spec.classes, spec.palette, limits))

        if any(record.georeferenced or "no_data_share" in record.scores for record in records):
            self.stored |= dict(format_version=RUN_JSON.version, no_data_label=spec.no_data_value)
        failures = [dict(source=source, cause=cause) for source, cause in failed.items()]
        self.save(complete=True, images=len(records), failed=failures, limits=limits, unfamiliar=bool(warning))
        self.edits.report()
        return RunOutcome(warning, len(decided["accept"]) if rule else None, promise, objects)

    # Reading

    @classmethod
    def open(cls, root: Path) -> "RunFolder":
        """A finished run of a model that predicts classes."""
        _check_is_run(root)
        with RUN_JSON.reading(root / "run.json") as stored:
            if not stored.get("complete"):
                raise DataError(f"The run in {root} is not finished. Run `mmseg-vbll predict` again to finish it.")
            if not stored["classes"]:
                raise DataError(f"{root} holds depth maps. Give a run of a model that predicts classes.")
            run = cls(root, RunSpec.from_stored(migrations.upgrade_run(stored)))
        run.stored, run.checksums = stored, dict(stored.get("checksums", {}))
        run.rescored = run.spec.background != migrations.scored_background(stored)
        return run

    @classmethod
    @contextmanager
    def locked(cls, root: Path) -> Iterator["RunFolder"]:
        """`open` a run in order to change it."""
        # First, since the lock would create the folder.
        _check_is_run(root)
        with lock_folder(root):
            yield (run := cls.open(root))
            run.edits.report()

    @cached_property
    def table(self) -> ScoreTable:
        """The finished run's scores. They never come from scores.csv, which users edit."""
        recorded = self.root / RECORDED_SCORES
        return ScoreTable.read(recorded) if recorded.is_file() else migrations.score_table(self.root, self.stored)

    def expected_dice(self) -> np.ndarray:
        """In the order of `table.names`, with NaN for an image that has no data."""
        return migrations.expected_dice(self.root, self.table, self.spec.classes[0] if self.rescored else None)

    def dice_by_name(self) -> dict[str, float]:
        """The expected Dice of each image that has data, sorted by name."""
        scores = zip(self.table.names, self.expected_dice().tolist(), strict=True)
        return {name: score for name, score in scores if not math.isnan(score)}

    def source(self, name: str) -> Path:
        """The image's file."""
        return migrations.absolute_source(self.root, Path(self.stored["sources"][name]))

    def picture(self, name: str) -> np.ndarray:
        """The image as H×W×3 RGB bytes."""
        source, image_format = self.source(name), self.spec.image_format
        if not source.is_file():
            raise DataError(f"{source} is gone. Put it back, or predict on the images where they are now.")
        return image_format.picture(image_format.read(decode(source), source))

    def _read_record(self, name: str) -> ImageRecord:
        if (record := self.files(name).read_record()) is None:
            raise DataError(
                f"{self.files(name).path('records')} is damaged or gone. Run `mmseg-vbll predict` again."
            )
        return record

    def _read_objects(self, name: str) -> list[FoundObject]:
        self.record(name)
        return self.files(name).read_objects()

    def size(self, name: str) -> Sequence[int]:
        return self.record(name).size

    def place(self, name: str) -> tuple[str, Box]:
        """The image, and the rows and columns of it, that the name stands for."""
        height, width = self.size(name)
        return name, (slice(0, height), slice(0, width))

    def cut_sides(self, name: str) -> tuple[bool, bool, bool, bool]:
        """Whether its image goes on beyond its top, bottom, left and right."""
        image, (rows, columns) = self.place(name)
        height, width = self.whole.size(image)
        return rows.start > 0, rows.stop < height, columns.start > 0, columns.stop < width

    def holder(self, image: str, found: FoundObject) -> str:
        """The one name of `table` that an image's object belongs to."""
        return image

    def objects_at(self, name: str) -> dict[int, FoundObject]:
        """The objects that may show there, by their numbers in their image."""
        image, box = self.place(name)
        return {number: each for number, each in enumerate(self.whole.objects(image), 1) if each.may_touch(box)}

    def label_file(self, name: str, suffix: str | None = None) -> Path:
        """The PNG, or the GeoTIFF, if it still holds the prediction."""
        path, record = self.files(name).path("labels", suffix), self.files(name).read_record()
        if not path.is_file():
            raise DataError(f"{path} is missing. Run `mmseg-vbll predict` again, with `labels` among --write.")
        written = record and (record.geotiff_checksum if suffix == GEOTIFF else record.labels_checksum)
        if written not in (None, checksum_of(path)):
            raise DataError(
                f"{path} has been edited, so it is no longer the prediction. Move it to a folder of your own "
                "labels, and run `mmseg-vbll predict` again."
            )
        return path

    def as_indices(self, saved: np.ndarray, values: Iterable[Any]) -> np.ndarray:
        """H×W class indices of saved labels that have these `values`, with K for any other."""
        labels = np.full(saved.shape[:2], len(self.spec.classes), np.int16)
        for label, value in enumerate(values):
            labels[(np.atleast_3d(saved) == value).all(2)] = label
        return labels

    def labels(self, name: str) -> np.ndarray:
        """The H×W predicted class indices, with K where there is no data."""
        record = self.files(name).read_record()
        if record and has_only_tiffs(record.size):
            raise DataError(
                f"{self.source(name)} is too large to export or to compare with a mask. Audit windows of it, "
                "with `mmseg-vbll pick --for audit --window PIXELS`."
            )
        values = self.spec.label_values or range(len(self.spec.classes))
        return self.as_indices(decode(self.label_file(name)).values, values)


def _check_is_run(root: Path) -> None:
    finish_replacing(root)
    if not read_run(root):
        raise DataError(f"{root} has no run.json of ours. Give the folder that `mmseg-vbll predict --out` wrote.")
