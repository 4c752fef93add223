"""The folder that `predict`, the demo and UncertaintyMapHook all write."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from mmseg.structures import SegDataSample
from PIL import Image

from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.evaluation.image_scores import MEANINGS
from mmseg_vbll.evaluation.tally import Tally
from mmseg_vbll.files.atomic import atomic_write, write_text
from mmseg_vbll.files.images import ValueRange, read_image
from mmseg_vbll.outputs.image_result import ImageRecord, ImageResult
from mmseg_vbll.outputs.run_files import OUTPUTS, TILES, RunFiles
from mmseg_vbll.outputs.score_table import columns_of, ranked_rows, score_table
from mmseg_vbll.visualization import draw_panel
from mmseg_vbll.visualization.page import render_page
from mmseg_vbll.visualization.panel import tiles_of
from mmseg_vbll.visualization.review_files import fitted_picture, planes_script, thumbnail


def limits_of(records: Sequence[ImageRecord]) -> dict[str, float]:
    """The tops of a run's colour scales. Nine images in ten fit under each, so one outlier cannot dim all."""
    peaks = {name: [record.peaks[name] for record in records] for name in (records[0].peaks if records else ())}
    return {name: max(float(f"{np.quantile(values, 0.9):.2g}"), 1e-9) for name, values in peaks.items()}


class OutputFolder:
    """Call `files.claim`, `write` for each image, `write_panel` for each once all are known, and `finish`.

    Args:
        root: the folder.
        dataset_meta: the `classes` and their `palette`; empty for depth.
        settings: what to record in run.json.
        outputs: which of `OUTPUTS` to write.
        probs: whether the maps include the K×H×W probabilities.
        value_range: for showing images of more than 8 bits.
        fingerprint: the same only for runs that may continue each other.
    """

    def __init__(
        self,
        root: Path,
        dataset_meta: Mapping[str, Any],
        settings: Mapping[str, Any],
        outputs: Collection[str] = tuple(OUTPUTS),
        probs: bool = False,
        value_range: ValueRange = None,
        fingerprint: str | None = None,
    ) -> None:
        for name in outputs:
            if name not in OUTPUTS:
                raise ConfigError(f"{name!r} is not an output. Choose from {', '.join(OUTPUTS)}.")
        if probs and "maps" not in outputs:
            raise ConfigError("The probabilities are stored with the maps. Write the maps too, or leave them out.")
        self.root, self.probs, self._value_range = root, probs, value_range
        self._classes = [str(name) for name in dataset_meta.get("classes") or ()]
        self._palette = [[int(value) for value in colour] for colour in dataset_meta.get("palette") or ()]
        self.outputs = [name for name in OUTPUTS if name in outputs and (self._classes or name != "labels")]
        settings = dict(settings, outputs=self.outputs, probs=probs)
        about = dict(fingerprint=fingerprint, settings=settings, classes=self._classes, palette=self._palette)
        self.files = RunFiles(root, about)

    def done(self, name: str, stamp: list[int]) -> ImageRecord | None:
        """The image's record, if its inputs are unchanged and its outputs all there."""
        record = self.files.read_record(name)
        paths = [self.files.path(kind, name, suffix) for kind in self.outputs for suffix in OUTPUTS[kind]]
        waiting = [self.files.path("panels", name)] * self.awaits_panel(name)
        whole = all(path.exists() or path in waiting for path in paths)
        return record if whole and record is not None and record.stamp == stamp else None

    def awaits_panel(self, name: str) -> bool:
        return self.files.path("panels", name, TILES).exists()

    def _picture(self, path: str) -> np.ndarray | None:
        """None for what only the config's own loader can read, such as an array or a file in an object store."""
        try:
            return read_image(path, self._value_range)
        except DataError:
            return None

    def write(
        self, name: str, sample: SegDataSample, stamp: Sequence[int] = (), tally: Tally | None = None
    ) -> ImageRecord:
        """Write one image's files. With its `gt_sem_seg`, the errors are scored and drawn."""
        result, path = ImageResult(sample, len(self._classes), self.probs), self.files.path
        if "maps" in self.outputs:
            stored: dict[str, Any] = {key: values for key, values in result.arrays.items() if key != "labels"}
            with atomic_write(path("maps", name)) as file:
                np.savez(file, **stored)
        if "labels" in self.outputs:
            self._write_labels(name, result.arrays["labels"])
        if {"panels", "review"} & {*self.outputs}:
            picture = fitted_picture(self._picture(sample.img_path), result.planes)
        if "panels" in self.outputs:
            tiles: dict[str, Any] = tiles_of(picture, result.planes)
            with atomic_write(path("panels", name, TILES)) as file:
                np.savez(file, **tiles)
        if "review" in self.outputs:
            write_text(path("review", name, ".js"), planes_script(picture, result.planes))
            with atomic_write(path("review", name, ".jpg")) as file:
                file.write(thumbnail(picture, result.planes, self._palette))
        record = result.record(name, str(sample.img_path))
        record = replace(record, stamp=list(stamp), labels_checksum=self.files.labels_checksum(name))
        self.files.write_record(record, tally or {})
        return record

    def _write_labels(self, name: str, labels: np.ndarray) -> None:
        if len(self._classes) <= 256:
            picture = Image.fromarray(labels.astype(np.uint8))
            picture.putpalette([value for colour in self._palette for value in colour])
        else:
            picture = Image.fromarray(labels.astype(np.uint16))
        with atomic_write(self.files.path("labels", name)) as file:
            # Pillow would pack a short palette into 1 to 4 bits a pixel, which some readers rescale.
            picture.save(file, "PNG", bits=8)

    def write_panel(self, name: str, limits: Mapping[str, float]) -> np.ndarray:
        with np.load(self.files.path("panels", name, TILES)) as tiles:
            panel = draw_panel(tiles["image"], tiles, self._classes, self._palette, limits)
        with atomic_write(self.files.path("panels", name)) as file:
            Image.fromarray(panel).save(file, "PNG")
        self.files.path("panels", name, TILES).unlink()
        return panel

    def write_metrics(self, metrics: Mapping[str, Any], plots: Mapping[str, Figure]) -> None:
        write_text(self.root / "metrics.json", json.dumps(metrics, indent=2, allow_nan=False) + "\n")
        for name, figure in plots.items():
            with atomic_write(self.root / "plots" / f"{name}.png") as file:
                figure.savefig(file, format="png", dpi=150)

    def finish(
        self,
        records: Sequence[ImageRecord],
        failed: Mapping[str, str],
        limits: Mapping[str, float],
        metrics: Mapping[str, Any] | None = None,
    ) -> None:
        """Write the table and the page, and mark the run complete."""
        rows = ranked_rows(records)
        write_text(self.root / "scores.csv", score_table(rows, self._classes))
        columns = columns_of(rows)
        page = dict(
            images=[
                (record.name, record.size, [*map(scores.get, columns)], record.classes) for record, scores in rows
            ],
            columns=columns,
            meanings=MEANINGS,
            outputs=self.outputs,
            failed=list(failed.values()),
            metrics=metrics,
        )
        write_text(self.root / "index.html", render_page(page, self._classes, self._palette, limits))
        failures = [dict(source=source, cause=cause) for source, cause in failed.items()]
        self.files.save(complete=True, images=len(records), failed=failures, limits=limits)
