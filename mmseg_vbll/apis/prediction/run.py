"""The loop of `predict`: choose the images that are still to do, predict them, and write the summaries."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from mmseg_vbll.apis.prediction.background import Background
from mmseg_vbll.apis.prediction.given_labels import GivenLabels
from mmseg_vbll.apis.prediction.processes import Processes
from mmseg_vbll.errors import DataError
from mmseg_vbll.evaluation.plots import save_plots
from mmseg_vbll.inference.arrays import to_block
from mmseg_vbll.inference.failures import wrap_memory_errors
from mmseg_vbll.inference.model import LoadedModel
from mmseg_vbll.inference.sources import ImageSource
from mmseg_vbll.io.geotiff import Grid
from mmseg_vbll.io.listing import read_run
from mmseg_vbll.log import progress_bar
from mmseg_vbll.models.blocks import TensorBlock
from mmseg_vbll.models.windows import NetworkInput, WindowPlan
from mmseg_vbll.runs.block import Block
from mmseg_vbll.runs.continuing import select_pending, skip_on_error
from mmseg_vbll.runs.folder import RunFolder, RunOutcome
from mmseg_vbll.runs.image_files import ImageRecord
from mmseg_vbll.runs.image_writer import RunImage
from mmseg_vbll.runs.rule import Rule

T = TypeVar("T")

# A GPU predicts an image in far less time than a core writes it. Each writer holds an image's maps.
_GPU_WRITERS = 4


@dataclass(frozen=True)
class _Job:
    """An image that is ready for the network. `name` is that of its outputs, and `mask` its H×W labels."""

    path: Path
    name: str
    source: ImageSource
    image: NetworkInput
    plan: WindowPlan
    grid: Grid | None
    mask: np.ndarray | None


class PredictionRun:
    """Writes to a claimed folder. `records` are the finished images, and `failed` says why each other is not."""

    def __init__(
        self, model: LoadedModel, folder: RunFolder, labels: GivenLabels | None, processes: Processes
    ) -> None:
        self._model, self._folder, self._labels, self._processes = model, folder, labels, processes
        self._keep_logits = folder.spec.probs or labels is not None
        self._stamps: dict[Path, list[int]] = {}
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

    def _prepare(self, path: Path, name: str) -> _Job:
        model, spec = self._model, self._folder.spec
        source, mask = self._labels.read(path) if self._labels else (model.open_image(path, by_window=True), None)
        if spec.draws:
            source.picture()  # now, since `prepare` frees the values that it is made from
        image, plan = model.prepare(source, in_blocks=True)
        return _Job(path, name, source, image, plan, source.grid() if spec.needs_grid else None, mask)

    def _to_block(self, job: _Job, block: TensorBlock, valid: np.ndarray | None) -> Block:
        mask, state = None, None
        if self._labels and job.mask is not None:
            mask = torch.from_numpy(job.mask[None, block.rows, block.columns].astype(np.int32))
            state = self._labels.metric_state(block, mask, job.source)
            mask = None if self._labels.are_anomalies else mask
        return replace(to_block(block, job.path, valid, self._folder.spec.probs, mask), metric_state=state)

    def _write(self, job: _Job, blocks: Iterable[TensorBlock]) -> None:
        """Write an image's outputs. Each block is written in the background while the next is predicted."""

        def add(block: TensorBlock, valid: np.ndarray | None) -> None:
            writer.add(self._to_block(job, block, valid))
            progress.update((block.rows.stop - block.rows.start) * (block.columns.stop - block.columns.start))

        height, width = job.plan.size
        bar = dict(unit="pixel", unit_scale=True, leave=False, disable=None if job.plan.block_size else True)
        with self._skip_on_error(job.path), job.source as source:
            picture = source.picture() if self._folder.spec.draws else None
            zoom = self._model.zoom(job.source)
            info = RunImage(str(job.path), (height, width), picture, job.grid, self._stamps[job.path], zoom)
            with (
                progress_bar(desc=job.path.name, total=height * width, **bar) as progress,
                self._folder.writer(job.name, info) as writer,
                Background() as adding,
            ):
                for block in blocks:
                    adding.start(add, block, source.valid(block.rows, block.columns))
                    del block  # or it would be held while the network runs
            self.records.append(writer.record)

    def _writer_count(self) -> int:
        """On a CPU, more would only take its cores. A block with logits holds too much of a GPU's memory."""
        return 1 if self._model.device.type != "cuda" or self._keep_logits else _GPU_WRITERS

    def _predict(self, paths: Sequence[Path], names: Mapping[Path, str]) -> None:
        """While the model works on one image, one thread reads the next and others write the last ones."""
        with Background() as reading, Background(self._writer_count()) as writing:
            for index, path in enumerate(self._progress(paths, "Predicting", "image")):
                with self._skip_on_error(path):
                    job = reading.wait() or self._prepare(path, names[path])
                    blocks = self._model.predict_blocks(job.source, job.image, job.plan, self._keep_logits)
                    if job.plan.block_size:
                        # A large image has the memory to itself, and its blocks are written as they come.
                        writing.wait()
                        self._write(job, blocks)
                    else:
                        if index + 1 < len(paths):
                            reading.start(self._prepare, paths[index + 1], names[paths[index + 1]])
                        writing.start(self._write, job, list(blocks))
                    del job, blocks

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
        # Threads finish in any order, which must not show in the summaries.
        self.records.sort(key=lambda record: record.name)
        self.failed = dict(sorted(self.failed.items()))

    def _progress(self, work: Sequence[T], title: str, unit: str) -> Iterable[T]:
        processes = self._processes
        title += f" (1 of {processes.count} processes)" if processes.count > 1 else ""
        return progress_bar(work, title, unit=unit, disable=None if work and processes.is_main else True)

    def _draw_panels(self) -> dict[str, float]:
        """Returns the limits of the colour scales."""
        folder, processes, limits, waiting = self._folder, self._processes, {}, []
        if processes.is_main:
            limits = folder.limits_for(self.records)
            folder.save(limits=limits)
            waiting = [record.name for record in self.records if folder.files(record.name).awaits_panel()]
        limits, waiting = processes.from_main((limits, waiting))
        with Background(torch.get_num_threads()) as drawing:
            for name in self._progress(processes.share_of(waiting), "Drawing", "panel"):
                drawing.start(folder.write_panel, name, limits)
        processes.gather(None)
        return limits

    def finish(self, rule: Rule | None = None) -> tuple[dict[str, Any] | None, RunOutcome]:
        """Draw the panels and, in the main process, write the summaries. Returns any metrics."""
        folder, metrics, limits = self._folder, None, self._draw_panels()
        if not self._processes.is_main:
            return None, RunOutcome(None)
        if self._labels:
            state = folder.metric_state(self.records)
            if any(kind in ("calibration", "unknown") for _, kind in state):
                metrics = self._labels.metrics(state)
            if ("", "calibration") in state:
                save_plots(state, folder.root / "plots")
        return metrics, folder.finish(self.records, self.failed, limits, metrics, rule)
