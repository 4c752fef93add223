"""The loop of `predict`: choose the images that are still to do, predict them, and write the summaries."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from mmseg.structures import SegDataSample

from mmseg_vbll.apis.prediction.background import Background
from mmseg_vbll.apis.prediction.given_labels import GivenLabels
from mmseg_vbll.apis.prediction.processes import Processes
from mmseg_vbll.apis.prediction.reading import ImageReader, LargeImage, SmallImage
from mmseg_vbll.errors import DataError
from mmseg_vbll.evaluation.plots import save_plots
from mmseg_vbll.inference.memory import wrap_memory_errors
from mmseg_vbll.inference.model import LoadedModel
from mmseg_vbll.inference.pieces import Piece
from mmseg_vbll.io.listing import read_run
from mmseg_vbll.log import progress_bar
from mmseg_vbll.models.samples import arrays_of, sampled_probs, sampling_step
from mmseg_vbll.runs.block import Block
from mmseg_vbll.runs.continuing import select_pending, skip_on_error
from mmseg_vbll.runs.folder import RunFolder, RunOutcome
from mmseg_vbll.runs.image_files import ImageRecord
from mmseg_vbll.runs.image_writer import ImageInfo
from mmseg_vbll.runs.rule import Rule

T = TypeVar("T")


class PredictionRun:
    """Writes to a claimed folder. `records` are the finished images, and `failed` says why each other is not."""

    def __init__(
        self, model: LoadedModel, folder: RunFolder, labels: GivenLabels | None, processes: Processes
    ) -> None:
        self._model, self._folder, self._labels, self._processes = model, folder, labels, processes
        self._stamps: dict[Path, list[int]] = {}
        self._reader, self._keeps_logits = ImageReader(model, folder, labels), folder.spec.probs or bool(labels)
        self.records: list[ImageRecord] = []
        self.failed: dict[str, str] = {}

    @contextmanager
    def _skip_on_error(self, path: Path) -> Iterator[None]:
        with skip_on_error(path, self.failed), wrap_memory_errors(path):
            yield

    def select_pending(self, names: Mapping[Path, str]) -> dict[Path, str]:
        """Reuse the images that are done, clear the stale outputs of the others, and return those."""
        labels = self._labels
        first = {path: pair.masks[0] for path, pair in labels.pairs.items() if pair.masks} if labels else {}
        masks = {path: mask for path, mask in first.items() if isinstance(mask, Path)}
        selection = select_pending(self._folder, names, masks, labels.checksums if labels else None)
        self.records, self._stamps, self.failed = selection.done, selection.pending, selection.failed
        return {path: names[path] for path in selection.pending}

    def _write(self, image: SmallImage, name: str, sample: SegDataSample) -> None:
        with self._skip_on_error(image.path):
            tally = self._labels.tally(sample) if self._labels else None
            arrays = arrays_of(sample, self._folder.spec.probs)
            size = next(iter(arrays.values())).shape
            every = slice(None, None, sampling_step(size))
            info = ImageInfo(str(image.path), size, image.picture, image.grid, self._stamps[image.path])
            with self._folder.writer(name, info) as writer:
                writer.add(Block(arrays, 0, 0, image.valid, sampled_probs(sample), (every, every), tally))
            self.records.append(writer.record)

    def _write_in_parts(self, image: LargeImage, name: str) -> None:
        def add(piece: Piece, valid: np.ndarray | None) -> None:
            sample, top, left = piece.sample, piece.rows.start, piece.columns.start
            tally = self._labels.tally(sample) if self._labels else None
            sampled = sample.sampled_log_probs.data.exp().cpu().numpy() if "sampled_log_probs" in sample else None
            arrays = arrays_of(sample, self._folder.spec.probs)
            writer.add(Block(arrays, top, left, valid, sampled, piece.sampled_at, tally))

        total = math.prod(image.size)
        with (
            progress_bar(
                desc=image.path.name, total=total, unit="pixel", unit_scale=True, leave=False
            ) as progress,
            self._reader.open(image, self._keeps_logits) as (picture, pieces),
            self._folder.writer(
                name, ImageInfo(str(image.path), image.size, picture, image.grid, self._stamps[image.path])
            ) as writer,
            Background() as writing,
        ):
            for piece, valid in pieces:
                writing.start(add, piece, valid)
                progress.update((piece.rows.stop - piece.rows.start) * (piece.columns.stop - piece.columns.start))
        self.records.append(writer.record)

    def predict_all(self, names: Mapping[Path, str]) -> None:
        """Predict this process's share of the main one's `names`, and pool the results of all."""
        processes, root = self._processes, self._folder.root
        names, self._stamps, claimed = processes.from_main(
            (names, self._stamps, processes.is_main and read_run(root))
        )
        if not all(processes.gather(read_run(root) == claimed)):
            raise DataError(f"{root} is not the same folder on every machine. Put it on a shared file system.")
        paths = list(names)
        if processes.count > 1:
            # Dealt out by the files' sizes, so that the shares take about as long.
            paths.sort(key=lambda path: self._stamps[path][0], reverse=True)
        self._predict(processes.share_of(paths), names)
        everyone = processes.gather((self.records, self.failed))
        for records, failed in everyone[1:] if processes.is_main else ():
            self.records += records
            self.failed |= failed

    def _progress(self, work: Sequence[T], title: str, unit: str) -> Iterable[T]:
        processes = self._processes
        title += f" (1 of {processes.count} processes)" if processes.count > 1 else ""
        return progress_bar(work, title, unit=unit, disable=None if work and processes.is_main else True)

    def _predict(self, paths: Sequence[Path], names: Mapping[Path, str]) -> None:
        """While the model works on one image, one thread reads the next and another writes the last.

        A large image has the memory to itself, and its parts are written as they come.
        """
        with Background() as reading, Background() as writing:
            for index, path in enumerate(self._progress(paths, "Predicting", "image")):
                with self._skip_on_error(path):
                    image = reading.wait() or self._reader.read(path)
                    if isinstance(image, LargeImage):
                        writing.wait()
                        self._write_in_parts(image, names[path])
                    else:
                        if index + 1 < len(paths):
                            reading.start(self._reader.read, paths[index + 1])
                        writing.start(
                            self._write, image, names[path], self._model.predict(image.packed, self._keeps_logits)
                        )
                    del image

    def _draw_panels(self) -> dict[str, float]:
        """Returns the limits of the colour scales."""
        folder, processes, limits, waiting = self._folder, self._processes, {}, []
        if processes.is_main:
            limits = folder.limits_for(self.records)
            folder.save(limits=limits)
            waiting = [record.name for record in self.records if folder.files(record.name).awaits_panel()]
        limits, waiting = processes.from_main((limits, waiting))
        with ExitStack() as stack:
            threads = itertools.cycle([stack.enter_context(Background()) for _ in range(torch.get_num_threads())])
            for name in self._progress(processes.share_of(waiting), "Drawing", "panel"):
                next(threads).start(folder.write_panel, name, limits)
        processes.gather(None)
        return limits

    def finish(self, rule: Rule | None = None) -> tuple[dict[str, Any] | None, RunOutcome]:
        """Draw the panels and, in the main process, write the summaries. Returns any metrics."""
        folder, metrics, limits = self._folder, None, self._draw_panels()
        if not self._processes.is_main:
            return None, RunOutcome(None)
        if self._labels:
            tally = folder.metric_state(self.records)
            if any(kind in ("calibration", "unknown") for _, kind in tally):
                metrics = self._labels.metrics(tally)
            if ("", "calibration") in tally:
                save_plots(tally, folder.root / "plots")
        return metrics, folder.finish(self.records, self.failed, limits, metrics, rule)
