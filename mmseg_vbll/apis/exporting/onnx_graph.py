"""Trace the two stages of prediction, and join them in one ONNX graph. Importing this needs the `onnx` extra."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import onnx
import torch
from onnx import TensorProto, compose, helper
from torch import Tensor, nn

from mmseg_vbll.apis.exporting.graph_stages import BandStage, NetworkStage
from mmseg_vbll.compat.tracing import keeping_sizes_free
from mmseg_vbll.models import UncertaintyEncoderDecoder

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


def _trace(
    stage: nn.Module, inputs: dict[str, Tensor], free_axes: Sequence[Sequence[int]], outputs: Sequence[str]
) -> onnx.ModelProto:
    shapes = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in free_axes)
    example = tuple(inputs.values())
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


def _loop_body(band: onnx.GraphProto) -> onnx.GraphProto:
    """The band's first two inputs become the outer graph's values of those names."""
    body = compose.add_prefix_graph(band, "band_")
    outer = [helper.make_node("Identity", [value.name], [f"band_{value.name}"]) for value in band.input[:2]]
    for value in (*body.input, *body.output):
        value.type.tensor_type.ClearField("shape")
    return helper.make_graph([*outer, *body.node], "band", body.input[2:], body.output, body.initializer)


def _joined_bands(names: Sequence[str]) -> list[onnx.NodeProto]:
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
            helper.make_node("Reshape", [f"{name}_kept", "image_size"], [name]),
        ]
    return nodes


@torch.no_grad()
def onnx_graph(model: UncertaintyEncoderDecoder) -> onnx.ModelProto:
    network, band = NetworkStage(model), BandStage(model)
    # torch would take a size of 1 to be fixed, and two equal sizes to be one.
    image = torch.zeros(2, 224, 288, 3, dtype=torch.uint8)
    maps, lines, shares = network(image)
    band_inputs = dict(image=image, maps=maps, lines=lines[0].clone(), shares=shares[0].clone())
    # The estimator keeps its tables once it has made them, and tracing would leave it placeholders.
    band(**band_inputs)
    whole = _trace(network, dict(image=image), [(0, 1, 2)], ["maps", "lines", "shares"])
    body = _loop_body(_trace(band, band_inputs, [(0, 1, 2), (1, 2), (1,), (0,)], band.names).graph)

    graph, size = whole.graph, ["batch", "height", "width"]
    stacked = [f"{name}_bands" for name in band.names]
    graph.node.append(helper.make_node("Scan", ["lines", "shares"], stacked, body=body, num_scan_inputs=2))
    graph.node.extend(_joined_bands(band.names))
    del graph.input[:], graph.output[:]
    graph.input.append(helper.make_tensor_value_info("image", TensorProto.UINT8, [*size, 3]))
    for name, value in zip(band.names, body.output, strict=True):
        graph.output.append(helper.make_tensor_value_info(name, value.type.tensor_type.elem_type, size))
    return whole
