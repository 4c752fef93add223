"""Labels, uncertainty maps and the review page for any images."""

import os
import sys
import zlib
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmseg.structures import SegDataSample
from tqdm import tqdm

from mmseg_vbll.apis.prediction.given_labels import GivenLabels
from mmseg_vbll.apis.prediction.inputs import find_inputs
from mmseg_vbll.apis.prediction.mask_naming import MaskNaming
from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.evaluation.plots import plots_of
from mmseg_vbll.evaluation.tally import Tally
from mmseg_vbll.files.run_folders import FOLDERS
from mmseg_vbll.loading.model import Predictor
from mmseg_vbll.loading.reading import read_config
from mmseg_vbll.outputs.folder import OutputFolder, limits_of
from mmseg_vbll.outputs.image_result import ImageRecord
from mmseg_vbll.outputs.names import output_names
from mmseg_vbll.outputs.run_files import LONGEST_NAME, OUTPUTS, stamp_of
from mmseg_vbll.version import __version__

# A larger image is written before the next is predicted, since holding the maps of both would double the memory.
_OVERLAP_PIXELS = 2**23


@dataclass(frozen=True)
class PredictResult:
    """What `predict` did.

    Attributes:
        out_dir: where it wrote.
        images: how many are done.
        reused: how many of those an earlier run had done.
        failed: why each of the others was left out, by its path.
        skipped: how many files are not images.
        metrics: with labels, what metrics.json holds.
    """

    out_dir: Path
    images: int
    reused: int
    failed: dict[str, str]
    skipped: int
    metrics: dict[str, float | None] | None


class _Run:
    def __init__(self, predictor: Predictor, folder: OutputFolder, labels: GivenLabels | None) -> None:
        self._predictor, self._folder, self._labels = predictor, folder, labels
        self.records: list[ImageRecord] = []
        self.failed: dict[str, str] = {}

    def fail(self, path: Path, cause: object) -> None:
        self.failed[str(path)] = str(cause)
        tqdm.write(str(cause), file=sys.stderr)

    def stamp(self, path: Path) -> list[int]:
        if self._labels is None:
            return stamp_of(path)
        mask = self._labels.masks[path]
        return [*stamp_of(path), zlib.crc32(mask.read_bytes())]

    def _read(self, path: Path) -> dict[str, Any]:
        return self._predictor.read(path, self._labels.loader_for(path) if self._labels else None)

    def _write(self, name: str, sample: SegDataSample, stamp: list[int]) -> ImageRecord:
        return self._folder.write(name, sample, stamp, self._labels.tally(sample) if self._labels else None)

    def predict_all(self, names: Mapping[Path, str]) -> None:
        """While the model works on one image, one thread reads the next and another writes the last."""
        writing: list[tuple[Path, Future[ImageRecord]]] = []

        def finish_writing() -> None:
            if writing:
                path, written = writing.pop()
                try:
                    self.records.append(written.result())
                except DataError as error:
                    self.fail(path, error)

        paths, stamps = list(names), {path: self.stamp(path) for path in names}
        with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
            reading = [reader.submit(self._read, first) for first in paths[:1]]
            for index, path in enumerate(tqdm(paths, "Predicting", unit="image", disable=not paths)):
                reading += [reader.submit(self._read, following) for following in paths[index + 1 : index + 2]]
                try:
                    sample = self._predictor.run(reading.pop(0).result(), self._folder.probs or bool(self._labels))
                except DataError as error:
                    self.fail(path, error)
                    continue
                finish_writing()
                writing.append((path, writer.submit(self._write, names[path], sample, stamps[path])))
                if sample.ori_shape[0] * sample.ori_shape[1] > _OVERLAP_PIXELS:
                    finish_writing()
                del sample
            finish_writing()

    def finish(self) -> dict[str, Any] | None:
        """Draw the panels, and write the summaries. Returns any metrics."""
        folder, metrics = self._folder, None
        # Once some panels are drawn, those of a continued run must take the same scales.
        limits = folder.files.run.get("limits") or limits_of(self.records)
        folder.files.save(limits=limits)
        waiting = [record.name for record in self.records if folder.awaits_panel(record.name)]
        for name in tqdm(waiting, "Drawing", unit="panel", disable=not waiting):
            folder.write_panel(name, limits)
        tally: Tally = {}
        for record in self.records if self._labels else ():
            folder.files.add_tally(record.name, tally)
        if self._labels and ("", "calibration") in tally:
            metrics = self._labels.metrics(tally)
            folder.write_metrics(metrics, plots_of(tally))
        folder.finish(self.records, self.failed, limits, metrics)
        return metrics


def _check_apart(paths: Sequence[Path], out_dir: Path) -> None:
    written = [(out_dir / name).resolve() for name in FOLDERS]
    for path in paths:
        if any(map(path.resolve().is_relative_to, written)):
            raise DataError(f"{path} lies where the outputs would go. Choose another output folder.")


def predict(
    config: str | Path,
    checkpoint: str | Path,
    inputs: Sequence[str | Path] | str | Path,
    out_dir: str | Path,
    *,
    labels: str | Path | None = None,
    outputs: Collection[str] = tuple(OUTPUTS),
    probs: bool = False,
    native_size: bool = False,
    value_range: Sequence[float] | None = None,
    bfloat16: bool = False,
    compiled: bool = False,
    device: str | None = None,
    overwrite: bool = False,
) -> PredictResult:
    """Write the output layout, or go on with the same run in `out_dir`. A bad image is named and left out.

    Args:
        config: the model's config.
        checkpoint: its weights.
        inputs: files, and folders to search at any depth.
        out_dir: where to write.
        labels: a folder of masks, to score and draw the errors.
        outputs: which of 'labels', 'maps', 'panels' and 'review' to write. The scores are always written.
        probs: also store the K×H×W probabilities.
        native_size: skip the test pipeline's resizing, and slide windows over each image.
        value_range: black and white in images of more than 8 bits, in place of the config's.
        bfloat16: run the network in bfloat16.
        compiled: use `torch.compile`.
        device: by default a GPU, if there is one.
        overwrite: remove an earlier run in `out_dir`, and start again.
    """
    out_dir, masks = Path(out_dir), None if labels is None else Path(labels)
    if masks is not None and not masks.is_dir():
        raise DataError(f"{masks} is not a folder. Give --labels the folder of the masks.")
    naming = MaskNaming.of(read_config(config))

    def is_mask(file: Path, root: Path) -> bool:
        between = (folder for folder in file.parents if root in folder.parents)
        return naming.is_mask(file, root) or (masks is not None and any(map(masks.samefile, between)))

    found = find_inputs([inputs] if isinstance(inputs, str | Path) else inputs, is_mask)
    _check_apart([*found.images, *filter(None, [masks])], out_dir)
    options: dict[str, Any] = dict(native_size=native_size, bfloat16=bfloat16, compiled=compiled)
    predictor = Predictor(config, checkpoint, device=device, value_range=value_range, **options)
    meta = predictor.model.dataset_meta
    if (probs or masks) and not meta.get("classes"):
        raise ConfigError(f"{config} predicts depth, and no classes. Leave out --probs and --labels.")
    if predictor.is_plain:
        print(
            f"{config} is a plain model, with only total entropy. `mmseg-vbll fit` adds the rest.", file=sys.stderr
        )
    given = None if masks is None else GivenLabels(masks, predictor.model)

    settings: dict[str, Any] = dict(
        command="predict", config=str(config), checkpoint=str(checkpoint), labels=labels and str(labels)
    )
    settings |= options | dict(value_range=predictor.value_range)
    fingerprint = predictor.fingerprint(__version__, sorted(outputs), probs, given and given.load)
    folder = OutputFolder(out_dir, meta, settings, outputs, probs, predictor.value_range, fingerprint)
    names = output_names(found.images, found.folders)
    long = [path for path, name in names.items() if len(os.fsencode(name.rpartition("/")[2])) > LONGEST_NAME]
    names = {path: name for path, name in names.items() if path not in long}
    unusable = {path: f"{path} has too long a name for its outputs. Shorten it." for path in long}
    unusable |= given.check(names, predictor.value_range) if given else {}
    folder.files.claim({name: os.path.abspath(path) for path, name in names.items()}, overwrite)

    run, pending = _Run(predictor, folder, given), {}
    for path, name in names.items():
        if path not in unusable and (record := folder.done(name, run.stamp(path))):
            run.records.append(replace(record, source=str(path)))
            continue
        try:
            folder.files.check_unedited(name)
            folder.files.remove(name)
            if path not in unusable:
                pending[path] = name
        except DataError as error:
            unusable[path] = str(error)
    for path, cause in unusable.items():
        run.fail(path, cause)
    reused = len(run.records)
    run.predict_all(pending)
    metrics = run.finish()
    return PredictResult(out_dir, len(run.records), reused, run.failed, found.skipped, metrics)
