"""The folder that `predict`, the demo and UncertaintyMapHook all write."""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mmseg_vbll.decisions import background_of, is_unfamiliar_run, unfamiliar_threshold
from mmseg_vbll.errors import ConfigError
from mmseg_vbll.evaluation.tally import MetricState
from mmseg_vbll.io.atomic import atomic_write, write_text
from mmseg_vbll.io.geotiff import Grid
from mmseg_vbll.io.pixel_size import pixel_area
from mmseg_vbll.models.scorers.familiarity import HeldOut
from mmseg_vbll.runs.audit_file import Picks, names_in
from mmseg_vbll.runs.colour_scales import run_limits
from mmseg_vbll.runs.image_result import Block, ImageRecord, view_picture
from mmseg_vbll.runs.image_scores import MEANINGS
from mmseg_vbll.runs.image_writer import ImageWriter, has_only_tiffs
from mmseg_vbll.runs.label_files import LabelFiles
from mmseg_vbll.runs.overlays import for_display
from mmseg_vbll.runs.page import render_page
from mmseg_vbll.runs.panel import draw_panel, tiles_of
from mmseg_vbll.runs.png import encode_png
from mmseg_vbll.runs.review_files import planes_script, thumbnail
from mmseg_vbll.runs.rule import Rule
from mmseg_vbll.runs.run_files import FORMAT_VERSION, GEOTIFF, GEOTIFF_OUTPUTS, OUTPUTS, TILES, RunFiles
from mmseg_vbll.runs.score_table import Rows, ScoreTable, columns_of, ranked_rows
from mmseg_vbll.runs.value_counts import merge_counts


class OutputFolder:
    """Call `files.claim`, `write` for each image, `write_panel` for each once all are known, and `finish`.

    Args:
        root: the folder.
        classes: the class names; none for depth.
        palette: their RGB colours.
        settings: what to record in run.json.
        outputs: which of `OUTPUTS` to write.
        probs: whether the maps include the K×H×W probabilities.
        fingerprint: the same only for runs that may continue each other.
        label_values: the number or RGB colour to save for each class, in place of its index.
        held_out: what the model's held-out images were like.
        meta: the model's `dataset_meta`, which may state its `background`.
        zero: the class that had the mask value 0 in training.

    Attributes:
        warning: after `finish`, a sentence if the run as a whole is unlike the training data.
        decisions: after `finish` with a rule, the names to `accept` and to `review`.
        promise: then what holds of the accepted, unless the run is unlike the training data.
    """

    def __init__(
        self,
        root: Path,
        classes: Sequence[str],
        palette: Sequence[Sequence[int]],
        settings: Mapping[str, Any],
        outputs: Collection[str] = tuple(OUTPUTS),
        probs: bool = False,
        fingerprint: str | None = None,
        label_values: Sequence[Any] | None = None,
        held_out: HeldOut | None = None,
        meta: Mapping[str, Any] | None = None,
        zero: int | None = None,
    ) -> None:
        for name in outputs:
            if name not in OUTPUTS:
                raise ConfigError(f"{name!r} is not an output. Choose from {', '.join(OUTPUTS)}.")
        if probs and "maps" not in outputs:
            raise ConfigError("The probabilities are stored with the maps. Write the maps too, or leave them out.")
        self.root, self.probs, self._held_out = root, probs, held_out or HeldOut()
        self.warning: str | None = None
        self.promise: str | None = None
        self.decisions: dict[str, list[str]] = {}
        self._classes, self._palette, self._labels = classes, palette, LabelFiles(classes, palette, label_values)
        self.outputs = [name for name in OUTPUTS if name in outputs and (self._classes or name != "labels")]
        self.draws = "panels" in outputs or "review" in outputs
        self.geotiffs = [name for name in self.outputs if name in GEOTIFF_OUTPUTS]
        settings = dict(settings, outputs=self.outputs, probs=probs)
        about: dict[str, Any] = dict(fingerprint=fingerprint, settings=settings, classes=classes, palette=palette)
        stated = "background" in (meta := meta or {})
        about |= dict(background=meta.get("background", background_of(classes, zero)), background_is_stated=stated)
        self.files = RunFiles(root, about | dict(label_values=label_values or list(range(len(classes)))))

    def done(self, name: str, stamp: list[int]) -> ImageRecord | None:
        """The image's record, if its inputs are unchanged and its outputs all there."""
        record = self.files.read_record(name)
        usual = {*self.outputs} - {*GEOTIFF_OUTPUTS} if record and has_only_tiffs(record.size) else self.outputs
        paths = [self.files.path(kind, name, suffix) for kind in usual for suffix in OUTPUTS[kind]]
        paths += [
            self.files.path(kind, name, GEOTIFF) for kind in self.geotiffs if record and record.georeferenced
        ]
        waiting = [self.files.path("panels", name)] * self.awaits_panel(name)
        complete = all(path.exists() or path in waiting for path in paths)
        return record if complete and record is not None and record.stamp == stamp else None

    def awaits_panel(self, name: str) -> bool:
        return self.files.path("panels", name, TILES).exists()

    def limits_for(self, records: Sequence[ImageRecord]) -> dict[str, float]:
        """The limits of the colour scales. A continued run keeps those that its panels were drawn with."""
        return run_limits(record.peaks for record in records) | self.files.run.get("limits", {})

    def write(
        self,
        name: str,
        source: str,
        arrays: Mapping[str, np.ndarray],
        picture: np.ndarray | None,
        stamp: Sequence[int] = (),
        tally: MetricState | None = None,
        valid: np.ndarray | None = None,
        grid: Grid | None = None,
        sampled_probs: np.ndarray | None = None,
    ) -> ImageRecord:
        """Write one image's files, from `arrays_of`, `sampled_probs` and its RGB `picture` at any size.

        `valid` says which pixels hold data. With a `grid`, the labels and maps are written as GeoTIFFs too.
        """
        with self.image_writer(name, arrays[next(iter(arrays))].shape[-2:], grid) as image:
            image.add(Block(arrays, valid, sampled_probs))
        return self.finish_image(image, source, picture, stamp, tally)

    def image_writer(self, name: str, size: Sequence[int], grid: Grid | None) -> ImageWriter:
        """For an image that comes in parts. Call `finish_image` after its `with` block."""
        return ImageWriter(self.files, self._labels, self.outputs, name, (size[0], size[1]), grid)

    def finish_image(
        self,
        image: ImageWriter,
        source: str,
        picture: np.ndarray | None,
        stamp: Sequence[int],
        tally: MetricState | None,
    ) -> ImageRecord:
        """Write what the panel and the page show of it, and mark it as done."""
        name, grid, result, path = image.name, image.grid, image.result, self.files.path
        picture = view_picture(picture, result.size if self.draws else (1, 1))
        if self.draws:
            picture = for_display(picture, result.planes.get("valid"))
        if "panels" in self.outputs:
            tiles: dict[str, Any] = tiles_of(picture, result.planes)
            with atomic_write(path("panels", name, TILES)) as file:
                np.savez(file, **tiles)
        if "review" in self.outputs:
            write_text(path("review", name, ".js"), planes_script(picture, result.planes))
            with atomic_write(path("review", name, ".jpg")) as file:
                file.write(thumbnail(picture, result.planes, self._palette))
        record = result.record(name, source, self._held_out.absent)
        if grid and (area := pixel_area(grid)):
            record.scores["area_m2"] = area * result.pixels
        record = replace(
            record,
            stamp=list(stamp),
            labels_checksum=self.files.labels_checksum(name),
            geotiff_checksum=self.files.labels_checksum(name, GEOTIFF) if grid else None,
            georeferenced=grid is not None,
            version=FORMAT_VERSION,
        )
        self.files.write_record(record, tally or {})
        return record

    def write_panel(self, name: str, limits: Mapping[str, float]) -> np.ndarray:
        with np.load(self.files.path("panels", name, TILES)) as tiles:
            panel = draw_panel(tiles["image"], tiles, self._classes, self._palette, limits)
        with atomic_write(self.files.path("panels", name)) as file:
            file.write(encode_png(panel))
        self.files.path("panels", name, TILES).unlink()
        return panel

    def _mark_unfamiliar(self, rows: Rows) -> None:
        scored = [scores for _, scores in rows if "unfamiliarity" in scores]
        threshold = unfamiliar_threshold(self._held_out.unfamiliarity)
        for scores in scored if math.isfinite(threshold) else ():
            scores["unfamiliar"] = scores["unfamiliarity"] > threshold
        if is_unfamiliar_run([scores["unfamiliarity"] for scores in scored], self._held_out.unfamiliarity):
            self.warning = (
                "These images as a whole are unlike those that the model learned from, so its results may be "
                "worse than their scores say. Audit a sample before you use them."
            )

    def _apply(self, rule: Rule, rows: Rows) -> None:
        self.decisions, self.promise = dict(accept=[], review=[]), None if self.warning else rule.promise
        for record, scores in rows:
            scores["decision"] = "review" if self.warning else rule.decision(scores)
            self.decisions[scores["decision"]].append(record.name)

    def _page(self, rows: Rows, **more: Any) -> dict[str, Any]:
        columns, records = [name for name in columns_of(rows) if name != "decision"], [row[0] for row in rows]

        def classes_of(record: ImageRecord) -> list[list[float | None]]:
            expected = dict(enumerate(record.class_dice))
            return [[*row, expected.get(int(row[0]))] for row in record.classes]

        return dict(
            # The marks stay through a rerun that gives the same predictions, such as one with labels.
            id=self.files.run.get("model") or self.files.run["settings"].get("checkpoint") or "",
            images=[(row.name, row.size, [*map(scores.get, columns)], classes_of(row)) for row, scores in rows],
            georeferenced=[record.name for record in records if record.georeferenced],
            columns=columns,
            meanings=MEANINGS,
            outputs=self.outputs,
            warning=self.warning,
            counts=merge_counts([row.counts for row in records], [math.prod(row.size) for row in records]),
            **more,
        )

    def finish(
        self,
        records: Sequence[ImageRecord],
        failed: Mapping[str, str],
        limits: Mapping[str, float],
        metrics: Mapping[str, Any] | None = None,
        rule: Rule | None = None,
    ) -> None:
        """Write any metrics, the table and the page, and mark the run complete."""
        if metrics is not None:
            write_text(self.root / "metrics.json", json.dumps(metrics, indent=2, allow_nan=False) + "\n")
        rows, summaries = ranked_rows(records), self.files.summaries
        self._mark_unfamiliar(rows)
        if rule:
            self._apply(rule, rows)
        summaries.write_scores(table := ScoreTable.of(rows, self._classes), self._classes)
        audit = names_in(Picks.read(self.root).drawn_from(table.expected_dice()))
        summaries.write_decisions(self.root, audit=audit, promise=self.promise, **self.decisions)
        page = self._page(rows, failed=list(failed.values()), metrics=metrics)
        write_text(self.root / "index.html", render_page(page, self._classes, self._palette, limits))
        failures = [dict(source=source, cause=cause) for source, cause in failed.items()]
        if any(record.georeferenced or "no_data_share" in record.scores for record in records):
            self.files.save(format_version=FORMAT_VERSION, no_data_label=self._labels.no_data)
        self.files.save(
            complete=True, images=len(records), failed=failures, limits=limits, unfamiliar=bool(self.warning)
        )
        self.files.edits.report()
