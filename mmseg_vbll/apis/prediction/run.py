"""The loop of `predict`: choose the images that are still to do, predict them, and write the summaries."""

import itertools
import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from mmseg.structures import SegDataSample
from tqdm import tqdm

from mmseg_vbll.apis.prediction.background import Background
from mmseg_vbll.apis.prediction.given_labels import GivenLabels
from mmseg_vbll.apis.prediction.processes import Processes
from mmseg_vbll.apis.prediction.reading import ImageReader, LargeImage, SmallImage
from mmseg_vbll.errors import DataError
from mmseg_vbll.evaluation.plots import save_plots
from mmseg_vbll.evaluation.tally import MetricState, merged
from mmseg_vbll.inference.memory import wrap_memory_errors
from mmseg_vbll.inference.model import LoadedModel
from mmseg_vbll.inference.pieces import Piece
from mmseg_vbll.io.decoding import decode
from mmseg_vbll.io.geotiff import checksums
from mmseg_vbll.io.listing import read_run
from mmseg_vbll.io.tiff import is_tiff
from mmseg_vbll.log import progress_bar
from mmseg_vbll.maps import MAPS
from mmseg_vbll.models.samples import arrays_of, sampled_probs
from mmseg_vbll.runs.folder import OutputFolder
from mmseg_vbll.runs.image_result import Block, ImageRecord
from mmseg_vbll.runs.rule import Rule
from mmseg_vbll.runs.run_files import stamp_of

T = TypeVar("T")


def _misread_by_version_1(path: Path) -> bool:
    """Whether a run of format version 1 may have wrong or missing outputs for this image or mask."""
    try:
        if not is_tiff(path):
            return False
        file = decode(path)
    except (OSError, DataError):
        return True
    with path.open("rb") as stream:
        swapped = stream.read(2) == b"MM" and file.values.itemsize > 1
    holed = file.with_data() is not None
    return swapped or holed or file.georeferenced or file.inverted or file.values.dtype == np.int8


class PredictionRun:
    """Writes to a claimed folder. `records` are the finished images, and `failed` says why each other is not."""

    def __init__(
        self, model: LoadedModel, folder: OutputFolder, labels: GivenLabels | None, processes: Processes
    ) -> None:
        self._model, self._folder, self._labels, self._processes = model, folder, labels, processes
        self._stamps: dict[Path, list[int]] = {}
        self._reader, self._keeps_logits = ImageReader(model, folder, labels), folder.probs or bool(labels)
        self.records: list[ImageRecord] = []
        self.failed: dict[str, str] = {}

    @contextmanager
    def _skip_on_error(self, path: Path) -> Iterator[None]:
        """Report an error that concerns only this image, and go on. A full disk still ends the run."""
        try:
            with wrap_memory_errors(path):
                yield
            return
        except DataError as error:
            cause = str(error)
        except (FileExistsError, IsADirectoryError, NotADirectoryError) as error:
            cause = f"The outputs of {path} collide with {error.filename2 or error.filename}. Rename one of them."
        self.failed[str(path)] = cause
        tqdm.write(cause, file=sys.stderr)

    def _masks(self, path: Path) -> list[Path]:
        masks = self._labels.pairs[path].masks[:1] if self._labels else ()
        return [mask for mask in masks if isinstance(mask, Path)]

    def _done(self, path: Path, name: str) -> ImageRecord | None:
        record = self._folder.done(name, self._stamps[path])
        if record and record.version == 1:
            tiffs = [mask for mask in self._masks(path) if mask.suffix.lower() in (".tif", ".tiff")]
            return None if any(map(_misread_by_version_1, [path, *tiffs])) else record
        return record

    def _stamp(self, path: Path) -> list[int]:
        for file in (path, *self._masks(path)):
            if not os.path.exists(file):
                raise DataError(f"{file} is missing, or is a broken link. Restore its target, or remove it.")
        try:
            return stamp_of(path) + (self._labels.checksums(path) if self._labels else []) + checksums(path)
        except OSError as error:
            raise DataError(
                f"{error.filename} cannot be read ({error.strerror}). Replace it or remove it."
            ) from error

    def select_pending(self, names: Mapping[Path, str]) -> dict[Path, str]:
        """Reuse the images that are done, clear the stale outputs of the others, and return those."""
        files, pending = self._folder.files, {}
        folders = {parent.as_posix() for name in names.values() for parent in Path(name).parents}
        for path, name in names.items():
            with self._skip_on_error(path):
                files.check_name_length(name, path)
                # Before anything is removed, so that an input on an unmounted disk keeps its outputs.
                self._stamps[path] = self._stamp(path)
                if record := self._done(path, name):
                    self.records.append(replace(record, source=str(path)))
                    continue
                files.check_no_collision(name, path, folders)
                files.check_unedited(name)
                files.remove(name)
                pending[path] = name
        return pending

    def _write(self, image: SmallImage, name: str, sample: SegDataSample) -> None:
        with self._skip_on_error(image.path):
            tally = self._labels.tally(sample) if self._labels else None
            arrays, about = arrays_of(sample, self._folder.probs), (image.picture, self._stamps[image.path], tally)
            self.records.append(
                self._folder.write(
                    name, str(image.path), arrays, *about, image.valid, image.grid, sampled_probs(sample)
                )
            )

    def _write_in_parts(self, image: LargeImage, name: str) -> None:
        tally: MetricState = {}

        def add(piece: Piece, valid: np.ndarray | None) -> None:
            sample, top, left = piece.sample, piece.rows.start, piece.columns.start
            if self._labels:
                tally.update(merged([tally, self._labels.tally(sample)]))
            sampled = sample.sampled_log_probs.data.exp().cpu().numpy() if "sampled_log_probs" in sample else None
            writer.add(Block(arrays_of(sample, self._folder.probs), valid, sampled, piece.sampled_at, top, left))

        total = math.prod(image.size)
        with (
            progress_bar(
                desc=image.path.name, total=total, unit="pixel", unit_scale=True, leave=False
            ) as progress,
            self._reader.open(image, self._keeps_logits) as (picture, pieces),
            self._folder.image_writer(name, image.size, image.grid) as writer,
            Background() as writing,
        ):
            for piece, valid in pieces:
                writing.start(add, piece, valid)
                progress.update((piece.rows.stop - piece.rows.start) * (piece.columns.stop - piece.columns.start))
        self.records.append(
            self._folder.finish_image(writer, str(image.path), picture, self._stamps[image.path], tally)
        )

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
            folder.files.save(limits=limits)
            waiting = [record.name for record in self.records if folder.awaits_panel(record.name)]
        limits, waiting = processes.from_main((limits, waiting))
        with ExitStack() as stack:
            threads = itertools.cycle([stack.enter_context(Background()) for _ in range(torch.get_num_threads())])
            for name in self._progress(processes.share_of(waiting), "Drawing", "panel"):
                next(threads).start(folder.write_panel, name, limits)
        processes.gather(None)
        return limits

    def finish(self, rule: Rule | None = None) -> dict[str, Any] | None:
        """Draw the panels and, in the main process, write the summaries. Returns any metrics."""
        folder, metrics, limits = self._folder, None, self._draw_panels()
        if not self._processes.is_main:
            return None
        if self._labels:
            tally: MetricState = {}
            for record in self.records:
                folder.files.add_tally(record.name, tally)
            # Images from an earlier release may lack a map, whose scores would then cover only some images.
            scored = [record.scores for record in self.records if "mean_total" in record.scores]
            shared = [name for name in MAPS if all(f"mean_{name}" in scores for scores in scored)]
            tally = {key: values for key, values in tally.items() if key[0] in ("", *shared)}
            if any(kind in ("calibration", "unknown") for _, kind in tally):
                metrics = self._labels.metrics(tally)
            if ("", "calibration") in tally:
                save_plots(tally, folder.root / "plots")
        folder.finish(self.records, self.failed, limits, metrics, rule)
        return metrics
