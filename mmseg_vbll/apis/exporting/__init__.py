"""Write a model as one ONNX graph, from an image to its labels and maps."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from mmengine import Config, ConfigDict

from mmseg_vbll.compat.extras import require
from mmseg_vbll.datasets.settings import is_mask_step, testing_steps
from mmseg_vbll.errors import ConfigError, DataError, InstallError
from mmseg_vbll.files.atomic import atomic_write
from mmseg_vbll.functional import AnalyticEstimator
from mmseg_vbll.loading.model import LoadedModel
from mmseg_vbll.loading.reading import read_config
from mmseg_vbll.models import UncertaintyEncoderDecoder
from mmseg_vbll.version import __version__

#: The version of the graph's inputs, outputs and metadata. Version 2 takes bands; a graph for RGB is still 1.
FORMAT_VERSION = 2

# The lowest that was tried and passed. 2.6 fails.
_LEAST_TORCH = "2.13"
_PLAIN_STEPS = ("LoadImageFromFile", "LoadScaledImage", "PackSegInputs")


@dataclass(frozen=True)
class ExportResult:
    """What `export` wrote.

    Attributes:
        path: the graph's file.
        outputs: the names of its outputs.
        left_out: the settings of what `predict` does to an image and the graph does not.
        sizes: the heights and widths at which it was compared with torch.
        difference: the largest that this found in any map.
        bands: the bands that its input holds, as floats. Empty if it takes RGB bytes.
    """

    path: Path
    outputs: list[str]
    left_out: list[dict[str, Any]]
    sizes: list[tuple[int, int]]
    difference: float
    bands: tuple[int, ...] = ()


def _load(config: str | Path, checkpoint: str | Path) -> LoadedModel:
    if "Depth" in str(read_config(config).get("model", {}).get("type")):
        raise ConfigError(f"{config} estimates depth, and `export` takes segmentation models. Use `predict`.")
    loaded = LoadedModel.load(config, checkpoint, "cpu")
    model = loaded.model
    if not isinstance(model, UncertaintyEncoderDecoder):
        raise ConfigError(f"{config} is a plain model, which gives no uncertainty. Run `mmseg-vbll fit` on it.")
    if not isinstance(model.estimator, AnalyticEstimator):
        raise ConfigError(
            f"{config} predicts with {type(model.estimator).__name__}, and a graph cannot. Remove model.estimator."
        )
    if type(model.data_preprocessor).__name__ != "SegDataPreProcessor":
        raise ConfigError(f"{config} has no SegDataPreProcessor, whose work the graph does. Give it one.")
    return loaded


def _left_out(cfg: Config, loads: bool) -> list[dict[str, Any]]:
    """With `loads`, the graph does the first step's scaling."""
    steps = [
        dict(step)
        for step in testing_steps(cfg)[loads:]
        if not is_mask_step(step) and not (step["type"] in _PLAIN_STEPS and step.keys() <= {"type", "meta_keys"})
    ]
    networks = {"test_cfg": cfg.model, "second_opinion.test_cfg": cfg.model.get("second_opinion", {})}
    windows = (dict(network.get("test_cfg") or {}, type=name) for name, network in networks.items())
    return [*steps, *(settings for settings in windows if settings.get("mode") == "slide")]


def export(
    config: str | Path, checkpoint: str | Path, out: str | Path, *, overwrite: bool = False
) -> ExportResult:
    """Write the graph, once onnxruntime has given the labels and maps that torch gives.

    Args:
        config: a Bayesian segmentation model's config.
        checkpoint: its weights.
        out: a name that ends in .onnx.
        overwrite: replace that file if it exists.
    """
    require("`mmseg-vbll export`", "onnx", "onnxruntime", "onnxscript")
    if torch.__version__ < _LEAST_TORCH:
        raise InstallError(
            f"The ONNX exporter of torch {torch.__version__} is too old for this graph. "
            f"Run, here or in an environment for exporting: pip install 'torch>={_LEAST_TORCH}'"
        )
    import onnx

    from mmseg_vbll.apis.exporting.onnx_check import check_graph
    from mmseg_vbll.apis.exporting.onnx_graph import onnx_graph

    out = Path(out)
    if out.suffix != ".onnx" or out.is_dir():
        raise DataError(f"{out} is no name for the graph's file. Give one that ends in .onnx.")
    if out.exists() and not overwrite:
        raise DataError(f"{out} exists. Choose another name, or add --overwrite.")
    loaded = _load(config, checkpoint)
    model, image_format = loaded.model, loaded.data.image_format
    left_out = _left_out(loaded.cfg, bool(image_format.mean))
    bands = tuple(image_format.band_numbers) if image_format.mean else ()
    model.bfloat16 = model.compiled = False
    for network in model.networks():
        network.test_cfg = ConfigDict(mode="whole")
    metadata = dict(
        format_version=FORMAT_VERSION if bands else 1,
        mmseg_vbll_version=__version__,
        classes=loaded.data.classes,
        palette=loaded.data.palette,
        left_out=left_out,
        **(dict(bands=bands) if bands else {}),
    )
    # Opened first, so that a folder that cannot be written fails before the long work.
    with atomic_write(out) as file:
        # Tracing runs any backbone's own code, and torch and onnxruntime have no common base for their errors.
        try:
            graph = onnx_graph(model, image_format)
            onnx.helper.set_model_props(graph, {k: json.dumps(v, default=str) for k, v in metadata.items()})
            content = graph.SerializeToString()
            sizes, difference = check_graph(content, model, image_format)
        except Exception as error:
            # The exporter wraps each error in pages of advice for its own developers.
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise ConfigError(
                f"The model of {config} gives no graph that is right at every size ({cause}), so nothing was "
                "written. Its backbone or head may depend on the image's size, as Swin does. Use `predict`."
            ) from error
        file.write(content)
    return ExportResult(out, [value.name for value in graph.graph.output], left_out, sizes, difference, bands)
