"""Labels and uncertainty maps for unlabelled images."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
from mmengine import Config
from mmengine.dataset import Compose
from mmseg.structures import SegDataSample
from tqdm import tqdm

from mmseg_vbll.apis.inputs import check_image, find_inputs
from mmseg_vbll.apis.loading import load_model
from mmseg_vbll.engine.output_folder import OUTPUT_FOLDERS, OutputFolder, epistemic_limit
from mmseg_vbll.engine.output_names import output_names
from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.models import UncertaintyEncoderDecoder


@dataclass(frozen=True)
class PredictResult:
    """`failed` maps each input that was left out to the cause. `skipped` counts files that are not images."""

    out_dir: Path
    images: int
    failed: dict[str, str]
    skipped: int


def _image_pipeline(cfg: Config) -> Compose:
    """The pipeline that `test` runs, less the masks."""
    dataset = (cfg.get("test_dataloader") or {}).get("dataset", {})
    steps = dataset.get("pipeline") or cfg.get("test_pipeline")
    if not steps:
        raise ConfigError(f"{cfg.filename} does not say how to load an image. Add a `test_pipeline`.")
    return Compose([step for step in steps if "Annotation" not in str(step["type"])])


def _predict_file(model: UncertaintyEncoderDecoder, pipeline: Compose, path: Path, probs: bool) -> SegDataSample:
    check_image(path)
    try:
        packed = pipeline(dict(img_path=str(path)))
    except AssertionError as error:  # mmcv's way to report a format that OpenCV lacks
        raise DataError("The config's pipeline cannot load it. Save it as PNG or JPEG.") from error
    except cv2.error as error:
        raise DataError(f"OpenCV failed on it in the config's pipeline ({error.err}). Check its size.") from error
    batch = model.data_preprocessor({key: [value] for key, value in packed.items()})
    try:
        return model.predict(**batch, keep_logits=probs)[0]
    except RuntimeError as error:
        height, width = batch["inputs"].shape[2:]
        raise DataError(
            f"The model failed on it at {width}×{height} pixels ({error}). Resize it in the test pipeline."
        ) from error


def predict(
    config: str | Path,
    checkpoint: str | Path,
    inputs: Sequence[str | Path] | str | Path,
    out_dir: str | Path,
    *,
    probs: bool = False,
    device: str | None = None,
    overwrite: bool = False,
) -> PredictResult:
    """Write the output layout for image files and folders. A bad image is named and left out.

    Args:
        config: the model's config.
        checkpoint: its weights.
        inputs: files, and folders to search at any depth.
        out_dir: where to write.
        probs: also store the K×H×W probabilities.
        device: by default a GPU, if there is one.
        overwrite: replace an earlier run in `out_dir`.
    """
    out_dir = Path(out_dir)
    found = find_inputs([inputs] if isinstance(inputs, str | Path) else inputs)
    written = [(out_dir / name).resolve() for name in OUTPUT_FOLDERS]
    for image in found.images:
        if any(map(image.resolve().is_relative_to, written)):
            raise DataError(f"{image} lies where the outputs would go. Choose another output folder.")
    model = load_model(config, checkpoint, device)
    pipeline = _image_pipeline(model.cfg)
    settings = dict(command="predict", config=str(config), checkpoint=str(checkpoint), probs=probs)
    folder = OutputFolder(out_dir, model.dataset_meta, settings)
    folder.start(overwrite)

    records, failed = [], {}
    for path, name in tqdm(output_names(found.images, found.folders).items(), "Predicting", unit="image"):
        try:
            records.append(folder.write(name, _predict_file(model, pipeline, path, probs), probs))
        except DataError as error:
            failed[str(path)] = str(error)
            tqdm.write(f"{path}: {error}", file=sys.stderr)
    limit = epistemic_limit(records)
    for record in tqdm(records, "Drawing", unit="panel"):
        folder.write_panel(record, limit)
    folder.finish(records, failed)
    return PredictResult(out_dir, len(records), failed, found.skipped)
