import json
import re
import shutil
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from graph_helpers import assert_same_as_torch, random_images, uncertain_model
from helpers import REPO, run
from mmengine import Config
from onnx import TensorProto, helper
from PIL import Image

from mmseg_vbll import apis
from mmseg_vbll.apis.exporting import onnx_graph
from mmseg_vbll.cli import main
from mmseg_vbll.errors import ConfigError, DataError, InstallError
from mmseg_vbll.loading.model import load_model

MAPS = ["total", "aleatoric", "epistemic", "confidence"]
# The example must not import these, even where they are installed.
WITHOUT_TORCH = "import sys; sys.modules.update(torch=None, mmseg=None, mmengine=None, mmseg_vbll=None)\n"


@pytest.mark.slow
@pytest.mark.onnx_export
def test_the_command_writes_a_graph_that_the_manual_example_runs(trained, data_root, tmp_path, capsys):
    assert main(["export", str(trained.config), str(trained.checkpoint), "--out", f"{tmp_path}/model.onnx"]) == 0
    assert "320×128, 160×192, 97×131, 45×19" in capsys.readouterr().out
    graph, model = onnx.load(tmp_path / "model.onnx"), load_model(trained.config, trained.checkpoint, "cpu")
    onnx.checker.check_model(graph)
    assert [value.name for value in graph.graph.output] == ["labels", *MAPS, "novelty", "unknown"]
    metadata = {entry.key: json.loads(entry.value) for entry in graph.metadata_props}
    assert (metadata["format_version"], metadata["left_out"]) == (1, [])
    assert metadata["classes"] == list(model.dataset_meta["classes"])
    assert str(REPO).encode() not in graph.SerializeToString()

    (example,) = re.findall(r"```python\n(.*?)```", (REPO / "docs/onnx.md").read_text(encoding="utf-8"), re.S)
    assert len(example.splitlines()) <= 10
    shutil.copy(data_root / "test/0.png", tmp_path / "street.png")
    run("-c", WITHOUT_TORCH + example + "np.savez('maps.npz', labels=labels, total=total)", cwd=tmp_path)
    # Through the pipeline's own loader, so that the order of the colours is checked too.
    apis.predict(trained.config, trained.checkpoint, [tmp_path / "street.png"], tmp_path / "out")
    found = np.load(tmp_path / "maps.npz")
    assert (found["labels"][0] == np.array(Image.open(tmp_path / "out/labels/street.png"))).mean() > 0.999
    np.testing.assert_allclose(found["total"][0], np.load(tmp_path / "out/maps/street.npz")["total"], atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("variant", "wrapped"), [("t-vbll", True), ("vbll", False)])
@pytest.mark.onnx_export
def test_onnxruntime_agrees_with_torch_where_the_series_fails(variant, wrapped):
    model = uncertain_model(variant, wrapped, keep_labels=wrapped)
    session = onnxruntime.InferenceSession(onnx_graph.onnx_graph(model).SerializeToString())
    for size in [(1, 1, 1), (3, 150, 101)]:
        images = random_images(*size)
        found = map(torch.from_numpy, session.run(None, dict(image=images.numpy())))
        assert_same_as_torch(dict(zip(["labels", *MAPS, "novelty"], found, strict=True)), model, images)


def graph_of_grey_levels(model, image_format):
    """The right inputs and outputs, and the wrong values."""
    size, names = ["batch", "height", "width"], ["labels", *MAPS, "novelty", "unknown"]
    kinds = [TensorProto.INT64, *[TensorProto.FLOAT] * 6]
    nodes = [helper.make_node("ReduceMax", ["image"], ["grey"], axes=[3], keepdims=0)]
    nodes += [helper.make_node("Cast", ["grey"], [name], to=kind) for name, kind in zip(names, kinds, strict=True)]
    outputs = [helper.make_tensor_value_info(name, kind, size) for name, kind in zip(names, kinds, strict=True)]
    image = helper.make_tensor_value_info("image", TensorProto.UINT8, [*size, 3])
    graph = helper.make_graph(nodes, "grey", [image], outputs)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


@pytest.mark.onnx_export
def test_a_graph_that_fails_the_check_replaces_nothing(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_graph, "onnx_graph", graph_of_grey_levels)
    out = tmp_path / "model.onnx"
    out.write_text("earlier")
    with pytest.raises(DataError, match="--overwrite"):
        apis.export(trained.config, trained.checkpoint, out)
    with pytest.raises(ConfigError, match="`labels` differs from torch's"):
        apis.export(trained.config, trained.checkpoint, out, overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(type="UncertaintyDepthEstimator"), "estimates depth"),
        (dict(estimator=dict(type="MonteCarloEstimator")), "Remove model.estimator"),
    ],
)
@pytest.mark.onnx_export
def test_a_model_that_has_no_graph_is_refused(trained, tmp_path, changes, message):
    cfg = Config.fromfile(trained.config)
    cfg.model.update(changes)
    cfg.dump(tmp_path / "config.py")
    with pytest.raises(ConfigError, match=message):
        apis.export(tmp_path / "config.py", trained.checkpoint, tmp_path / "model.onnx")


@pytest.mark.onnx_export
def test_a_plain_model_is_sent_to_fit(trained_stock, tmp_path):
    with pytest.raises(ConfigError, match="mmseg-vbll fit"):
        apis.export(trained_stock.config, trained_stock.checkpoint, tmp_path / "model.onnx")


@pytest.mark.onnx_export
def test_the_checkpoint_cannot_be_the_output(trained):
    with pytest.raises(DataError, match=r"ends in \.onnx"):
        apis.export(trained.config, trained.checkpoint, trained.checkpoint, overwrite=True)


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(InstallError, match=r"pip install onnxscript$"):
        apis.export("config.py", "model.pth", "model.onnx")


def test_an_old_torch_is_named_as_the_cause(monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.6.0+cu124"))
    with pytest.raises(InstallError, match=r"pip install 'torch>=2\.13'"):
        apis.export("config.py", "model.pth", "model.onnx")
