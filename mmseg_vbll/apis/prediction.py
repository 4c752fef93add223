"""Labels and uncertainty maps for unlabelled images."""

import sys
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from mmseg_vbll.apis.inputs import find_inputs
from mmseg_vbll.apis.predictor import Predictor
from mmseg_vbll.engine.output_folder import OUTPUT_FOLDERS, ImageRecord, OutputFolder, epistemic_limit
from mmseg_vbll.engine.output_names import output_names
from mmseg_vbll.errors import DataError

# A larger image is written before the next is predicted, since holding the maps of both would double the memory.
_OVERLAP_PIXELS = 2**23


@dataclass(frozen=True)
class PredictResult:
    """`failed` maps each input that was left out to the cause. `skipped` counts files that are not images."""

    out_dir: Path
    images: int
    failed: dict[str, str]
    skipped: int


def _predict_all(
    predictor: Predictor, names: Mapping[Path, str], folder: OutputFolder
) -> tuple[list[ImageRecord], dict[str, str]]:
    """While the model works on one image, one thread reads the next and another writes the last."""
    records: list[ImageRecord] = []
    failed: dict[str, str] = {}
    writing: list[tuple[Path, Future[ImageRecord]]] = []

    def fail(path: Path, error: DataError) -> None:
        failed[str(path)] = str(error)
        tqdm.write(f"{path}: {error}", file=sys.stderr)

    def finish_writing() -> None:
        if writing:
            path, written = writing.pop()
            try:
                records.append(written.result())
            except DataError as error:
                fail(path, error)

    paths = list(names)
    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
        reading = [reader.submit(predictor.read, paths[0])]
        for index, path in enumerate(tqdm(paths, "Predicting", unit="image")):
            reading += [reader.submit(predictor.read, following) for following in paths[index + 1 : index + 2]]
            try:
                sample = predictor.run(reading.pop(0).result(), folder.probs)
            except DataError as error:
                fail(path, error)
                continue
            finish_writing()
            writing.append((path, writer.submit(folder.write, names[path], sample)))
            if sample.pred_sem_seg.data.numel() > _OVERLAP_PIXELS:
                finish_writing()
            del sample
        finish_writing()
    return records, failed


def predict(
    config: str | Path,
    checkpoint: str | Path,
    inputs: Sequence[str | Path] | str | Path,
    out_dir: str | Path,
    *,
    outputs: Collection[str] = tuple(OUTPUT_FOLDERS),
    probs: bool = False,
    native_size: bool = False,
    bfloat16: bool = False,
    compiled: bool = False,
    device: str | None = None,
    overwrite: bool = False,
) -> PredictResult:
    """Write the output layout for image files and folders. A bad image is named and left out.

    Args:
        config: the model's config.
        checkpoint: its weights.
        inputs: files, and folders to search at any depth.
        out_dir: where to write.
        outputs: which of 'labels', 'maps' and 'panels' to write. The scores are always written.
        probs: also store the K×H×W probabilities.
        native_size: skip the test pipeline's resizing, and slide windows over each image.
        bfloat16: run the network in bfloat16.
        compiled: use `torch.compile`.
        device: by default a GPU, if there is one.
        overwrite: replace an earlier run in `out_dir`.
    """
    out_dir = Path(out_dir)
    found = find_inputs([inputs] if isinstance(inputs, str | Path) else inputs)
    written = [(out_dir / name).resolve() for name in OUTPUT_FOLDERS]
    for image in found.images:
        if any(map(image.resolve().is_relative_to, written)):
            raise DataError(f"{image} lies where the outputs would go. Choose another output folder.")
    options = dict(native_size=native_size, bfloat16=bfloat16, compiled=compiled)
    predictor = Predictor(config, checkpoint, device=device, **options)
    settings = dict(command="predict", config=str(config), checkpoint=str(checkpoint), **options)
    folder = OutputFolder(out_dir, predictor.model.dataset_meta, settings, outputs, probs)
    names = output_names(found.images, found.folders)
    folder.start(names.values(), overwrite)

    records, failed = _predict_all(predictor, names, folder)
    if "panels" in folder.outputs:
        limit = epistemic_limit(records)
        for record in tqdm(records, "Drawing", unit="panel"):
            folder.write_panel(record, limit)
    folder.finish(records, failed)
    return PredictResult(out_dir, len(records), failed, found.skipped)
