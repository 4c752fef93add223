"""Trace the stages of prediction, and join them in one ONNX graph. Importing this needs the `onnx` extra."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx
import torch
from onnx import TensorProto, compose, helper
from torch import nn

from mmseg_vbll.apis.exporting.graph_input import InputStage
from mmseg_vbll.apis.exporting.graph_stages import BandStage, network_stages
from mmseg_vbll.compat.tracing import keeping_sizes_free
from mmseg_vbll.inference.model import LoadedModel
from mmseg_vbll.runs.block import no_data_label

_OPSET = 18


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter reports on its own workings. What matters to a user is the check that follows."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


def _free(*axes: int) -> dict[int, Any]:
    return dict.fromkeys(axes, torch.export.Dim.AUTO)


def _trace(
    stage: nn.Module, example: tuple, shapes: tuple, inputs: Sequence[str], outputs: Sequence[str]
) -> onnx.ModelProto:
    with _quietly(), keeping_sizes_free():
        program = torch.export.export(stage.eval(), example, dynamic_shapes=shapes, strict=False)
        translated = torch.onnx.export(
            program,
            example,
            input_names=list(inputs),
            output_names=list(outputs),
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert translated is not None
    model = translated.model_proto
    # These hold source lines and paths of this machine, and sizes named for this stage alone.
    for part in (
        model.graph,
        *model.graph.node,
        *model.graph.input,
        *model.graph.output,
        *model.graph.initializer,
    ):
        del part.metadata_props[:]
    del model.graph.value_info[:]
    return model


def _loop(stage: onnx.ModelProto, scanned: str, outputs: Sequence[str]) -> onnx.NodeProto:
    """Runs a stage on each slice of its input `scanned`. Inputs are the outer graph's values, by name."""
    prefix = f"in_{scanned}_"
    body = compose.add_prefix_graph(stage.graph, prefix)
    fixed = [value.name for value in stage.graph.input if value.name != scanned]
    outer = [helper.make_node("Identity", [name], [prefix + name]) for name in fixed]
    for value in (*body.input, *body.output):
        value.type.tensor_type.ClearField("shape")
    inputs = [value for value in body.input if value.name == prefix + scanned]
    graph = helper.make_graph([*outer, *body.node], scanned, inputs, body.output, body.initializer)
    return helper.make_node("Scan", [scanned], outputs, body=graph, num_scan_inputs=1)


def _joined_bands(names: Sequence[str], suffix: str) -> list[onnx.NodeProto]:
    """From B×R×W to N×H×W, less the rows that filled the last band."""
    nodes = [
        helper.make_node("Constant", [], ["zero"], value_ints=[0]),
        helper.make_node("Shape", ["image"], ["image_size"], end=3),
        helper.make_node("Shape", ["image"], ["image_rows"], end=2),
        helper.make_node("ReduceProd", ["image_rows"], ["row_count"]),
    ]
    for name in names:
        nodes += [
            helper.make_node("Flatten", [f"{name}_bands"], [f"{name}_rows"], axis=2),
            helper.make_node("Slice", [f"{name}_rows", "zero", "row_count"], [f"{name}_kept"]),
            helper.make_node("Reshape", [f"{name}_kept", "image_size"], [name + suffix]),
        ]
    return nodes


def _marked_no_data(names: Sequence[str], suffix: str, classes: int) -> list[onnx.NodeProto]:
    """Where a band is not finite, NaN in the maps and no class in the labels."""
    nodes = [
        helper.make_node("Constant", [], ["band_axis"], value_ints=[3]),
        helper.make_node("Constant", [], ["no_data_label"], value_int=no_data_label(classes)),
        helper.make_node("Constant", [], ["no_data_value"], value_float=float("nan")),
        helper.make_node("ReduceSum", ["image", "band_axis"], ["image_sum"], keepdims=0),
        helper.make_node("IsNaN", ["image_sum"], ["image_nan"]),
        helper.make_node("IsInf", ["image_sum"], ["image_inf"]),
        helper.make_node("Or", ["image_nan", "image_inf"], ["no_data"]),
    ]
    fills = ("no_data_label" if name == "labels" else "no_data_value" for name in names)
    return nodes + [
        helper.make_node("Where", ["no_data", fill, name + suffix], [name])
        for name, fill in zip(names, fills, strict=True)
    ]


@torch.no_grad()
def onnx_graph(loaded: LoadedModel, labels_only: bool = False) -> onnx.ModelProto:
    prepare, networks = InputStage(loaded), network_stages(loaded.model, labels_only)
    bands, numbers = len(loaded.image_format.mean), range(len(networks))
    # torch would take a size of 1 to be fixed, and two equal sizes to be one.
    image = torch.zeros(2, 96, 160, bands or 3, dtype=torch.float32 if bands else torch.uint8)
    rows, *cut = prepare(image)
    names = ["rows", *(f"{part}_{index}" for index in numbers for part in ("windows", "layout"))]
    whole = _trace(prepare, (image,), (_free(0, 1, 2),), ["image"], names)
    graph, size, coarse = whole.graph, ["batch", "height", "width"], []
    for index, network in enumerate(networks):
        window = torch.zeros(2, cut[0].shape[2], 224, 288)
        coarse += [network(window).repeat(len(cut[2 * index]) + 2, 1, 1, 1, 1), cut[2 * index + 1]]
        traced = _trace(network, (window,), (_free(0, 2, 3),), [f"windows_{index}"], ["coarse"])
        graph.node.append(_loop(traced, f"windows_{index}", [f"maps_{index}"]))
    band, example = BandStage(loaded, networks, prepare.resizes, labels_only), (image, rows[0].clone(), coarse)
    # The estimator caches its tables, and tracing would leave placeholders in that cache.
    band(*example)
    names = ["image", "rows", *(f"{part}_{index}" for index in numbers for part in ("maps", "layout"))]
    shapes = _free(0, 1, 2), _free(0), [_free(0, 1, 2, 3), {}] * len(networks)
    body = _trace(band, example, shapes, names, band.names)
    graph.node.append(_loop(body, "rows", [f"{name}_bands" for name in band.names]))
    suffix = "_unmarked" if bands else ""
    graph.node.extend(_joined_bands(band.names, suffix))
    graph.node.extend(_marked_no_data(band.names, suffix, loaded.model.num_classes) if bands else [])
    del graph.input[:], graph.output[:]
    graph.input.append(
        helper.make_tensor_value_info(
            "image", TensorProto.FLOAT if bands else TensorProto.UINT8, [*size, bands or 3]
        )
    )
    for name, value in zip(band.names, body.graph.output, strict=True):
        graph.output.append(helper.make_tensor_value_info(name, value.type.tensor_type.elem_type, size))
    return whole
