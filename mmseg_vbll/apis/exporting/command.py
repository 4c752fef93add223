"""Write a model as one ONNX graph, from an image to its labels and maps."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmseg.models.segmentors import DepthEstimator
from mmseg.registry import MODELS

from mmseg_vbll.compat.configs import registered_class
from mmseg_vbll.compat.extras import require
from mmseg_vbll.errors import ConfigError, DataError, InstallError
from mmseg_vbll.functional import AnalyticEstimator
from mmseg_vbll.inference.loading import read_config
from mmseg_vbll.inference.model import LoadedModel
from mmseg_vbll.inference.options import PredictOptions
from mmseg_vbll.inference.pipeline import is_stock_preprocessor
from mmseg_vbll.io.atomic import atomic_write
from mmseg_vbll.models import UncertaintyEncoderDecoder
from mmseg_vbll.models.backbones.dinov2 import Dinov2
from mmseg_vbll.version import __version__

# The lowest that was tried and passed. 2.6 fails.
_LEAST_TORCH = "2.13"


@dataclass(frozen=True)
class ExportResult:
    """What `export` wrote.

    Attributes:
        path: the graph's file.
        outputs: the names of its outputs.
        left_out: the settings of the loader, if it has to make RGB bytes of a file in a way of its own.
        sizes: the heights and widths at which it was compared with torch.
        difference: the largest that this found in any map, or 0 if it has none.
        bands: the bands that its input holds, as floats. Empty if it takes RGB bytes.
    """

    path: Path
    outputs: list[str]
    left_out: list[dict[str, Any]]
    sizes: list[tuple[int, int]]
    difference: float
    bands: tuple[int, ...] = ()


def _load(config: str | Path, checkpoint: str | Path, scale: float | None) -> LoadedModel:
    cfg = read_config(config)
    if "type" in cfg.get("model", {}) and issubclass(registered_class(cfg.model, MODELS), DepthEstimator):
        raise ConfigError(f"{config} estimates depth, and `export` takes segmentation models. Use `predict`.")
    loaded = LoadedModel.load(cfg, checkpoint, "cpu", PredictOptions(scale=scale))
    model = loaded.model
    if not isinstance(model, UncertaintyEncoderDecoder):
        raise ConfigError(f"{config} is a plain model, which gives no uncertainty. Run `mmseg-vbll fit` on it.")
    if not isinstance(model.estimator, AnalyticEstimator):
        raise ConfigError(
            f"{config} predicts with {type(model.estimator).__name__}, and a graph cannot. Remove model.estimator."
        )
    if not is_stock_preprocessor(model.data_preprocessor):
        raise ConfigError(f"{config} has no SegDataPreProcessor, whose work the graph does. Give it one.")
    return loaded


def _check_free(out: Path, overwrite: bool) -> None:
    if out.exists() and not overwrite:
        raise DataError(f"{out} exists. Choose another name, or add --overwrite.")


def _metadata(loaded: LoadedModel, resizes: bool) -> dict[str, Any]:
    image_format, loader = loaded.image_format, loaded.pipeline.steps[0]
    bands = list(image_format.band_numbers) if image_format.mean else None
    is_left_out = not bands and (image_format.value_range or image_format.bands)
    optional = dict(
        bands=bands,
        band_tags=loader.get("band_tags"),
        scale=resizes and loaded.scaling.of(None)[0],
        training_scale=loaded.scaling.record,
        has_width=loaded.model.has_width,
    )
    return dict(
        # The lowest version that describes the graph, so that older programs accept what they can run.
        format_version=3 if resizes else 2 if bands else 1,
        mmseg_vbll_version=__version__,
        classes=loaded.classes,
        palette=np.asarray(loaded.dataset_meta["palette"], int).tolist(),
        left_out=[dict(loader)] if is_left_out else [],
    ) | {name: value for name, value in optional.items() if value}


def export(
    config: str | Path,
    checkpoint: str | Path,
    out: str | Path,
    *,
    scale: float | None = None,
    labels_only: bool = False,
    overwrite: bool = False,
) -> ExportResult:
    """Write the graph, once onnxruntime has given the labels and maps that `predict` gives.

    Args:
        config: a Bayesian segmentation model's config.
        checkpoint: its weights.
        out: a name that ends in .onnx.
        scale: resize each side by this before the network, as `predict` does.
        labels_only: leave out the maps, which makes the graph faster.
        overwrite: replace that file if it exists.
    """
    require("`mmseg-vbll export`", "onnx", "onnxruntime", "onnxscript")
    if torch.__version__ < _LEAST_TORCH:
        raise InstallError(
            f"The ONNX exporter of torch {torch.__version__} is too old for this graph. "
            f"Run, here or in an environment for exporting: pip install 'torch>={_LEAST_TORCH}'"
        )
    import onnx

    from mmseg_vbll.apis.exporting.graph_input import InputStage
    from mmseg_vbll.apis.exporting.onnx_check import check_graph
    from mmseg_vbll.apis.exporting.onnx_graph import onnx_graph

    out = Path(out)
    if out.suffix != ".onnx" or out.is_dir():
        raise DataError(f"{out} is no name for the graph's file. Give one that ends in .onnx.")
    _check_free(out, overwrite)
    loaded = _load(config, checkpoint, 1 if scale is None else scale)
    loaded.model.bfloat16 = loaded.model.compiled = False
    loaded.model.every_pixel = True
    for module in loaded.model.modules():
        if isinstance(module, Dinov2):
            module.int8 = False
    metadata = _metadata(loaded, InputStage(loaded).resizes)
    # A folder that cannot be written fails before the long work.
    out.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=out.parent).close()
    # Tracing runs any backbone's own code, and torch and onnxruntime have no common base for their errors.
    try:
        graph = onnx_graph(loaded, labels_only)
        onnx.helper.set_model_props(graph, {k: json.dumps(v, default=str) for k, v in metadata.items()})
        content = graph.SerializeToString()
        sizes, difference = check_graph(content, loaded)
    except Exception as error:
        # The exporter wraps each error in pages of advice for its own developers.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ConfigError(
            f"The model of {config} gives no graph with the results of `predict` ({cause}), so nothing was "
            "written. A network whose code branches on the image's size, as Swin's does, has none. Use `predict`."
        ) from error
    _check_free(out, overwrite)
    with atomic_write(out) as file:
        file.write(content)
    outputs = [value.name for value in graph.graph.output]
    return ExportResult(out, outputs, metadata["left_out"], sizes, difference, tuple(metadata.get("bands", ())))
