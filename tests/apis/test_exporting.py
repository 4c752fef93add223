import json
import re
import shutil
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from graph_helpers import assert_same_as_torch, loaded, random_images, uncertain_model
from helpers import REPO, perturb, run, save_image, tiny_config
from mmengine import Config
from mmseg.registry import MODELS
from onnx import TensorProto, helper
from PIL import Image
from torch.nn.functional import interpolate

from mmseg_vbll import apis
from mmseg_vbll.apis.exporting import onnx_graph
from mmseg_vbll.apis.exporting.graph_resizing import BicubicByMatrices
from mmseg_vbll.cli import main
from mmseg_vbll.errors import ConfigError, DataError, InstallError

MAPS = ["total", "aleatoric", "epistemic", "confidence"]
# The example must not import these, even where they are installed.
WITHOUT_TORCH = "import sys; sys.modules.update(torch=None, mmseg=None, mmengine=None, mmseg_vbll=None)\n"


@pytest.mark.slow
@pytest.mark.onnx_export
def test_the_command_writes_a_graph_that_the_manual_example_runs(trained, data_root, tmp_path):
    printed = run(
        "-m", "mmseg_vbll", "export", trained.config, trained.checkpoint, "--out", tmp_path / "model.onnx"
    )
    assert "320×128, 160×192, 97×131, 45×19" in printed
    graph = onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(graph)
    assert [value.name for value in graph.graph.output] == ["labels", *MAPS, "novelty", "unknown"]
    metadata = {entry.key: json.loads(entry.value) for entry in graph.metadata_props}
    assert (metadata["format_version"], metadata["left_out"]) == (1, [])
    assert metadata["classes"] == apis.Inferencer(trained.config, trained.checkpoint).classes
    assert str(REPO).encode() not in graph.SerializeToString()

    (example,) = re.findall(
        r"```python\n(.*?)```",
        (REPO / "docs/python.md").read_text("utf-8").split("## ONNX")[1].split("\n## ")[0],
        re.S,
    )
    assert len(example.splitlines()) <= 10
    shutil.copy(data_root / "test/0.png", tmp_path / "street.png")
    run("-c", WITHOUT_TORCH + example + "np.savez('maps.npz', labels=labels, total=total)", cwd=tmp_path)
    # Through the pipeline's own loader, so that the order of the colours is checked too.
    apis.predict(trained.config, trained.checkpoint, [tmp_path / "street.png"], tmp_path / "out")
    found = np.load(tmp_path / "maps.npz")
    assert (found["labels"][0] == np.array(Image.open(tmp_path / "out/labels/street.png"))).mean() > 0.999
    np.testing.assert_allclose(found["total"][0], np.load(tmp_path / "out/maps/street.npz")["total"], atol=2e-3)


@pytest.mark.slow
@pytest.mark.onnx_export
@pytest.mark.exhaustive
def test_onnxruntime_agrees_with_torch_where_the_series_fails():
    model = uncertain_model("t-vbll", True, keep_labels=True)
    session = onnxruntime.InferenceSession(onnx_graph.onnx_graph(loaded(model)).SerializeToString())
    for size in [(1, 1, 1), (3, 150, 101)]:
        images = random_images(*size)
        found = map(torch.from_numpy, session.run(None, dict(image=images.numpy())))
        assert_same_as_torch(dict(zip(["labels", *MAPS, "novelty"], found, strict=True)), model, images)


@pytest.mark.parametrize("size", [(1, 3), (7, 9), (4, 23)])
def test_bicubic_resizing_by_matrices_is_torchs(size):
    maps = torch.randn(2, 3, 7, 10)
    with BicubicByMatrices():
        found = [interpolate(maps, size, mode=mode) for mode in ("bicubic", "bilinear")]
    expected = [interpolate(maps, size, mode=mode) for mode in ("bicubic", "bilinear")]
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)


def grey_model(folder, *steps):
    """A stock backbone with one input channel, whose config slides windows."""
    backbone = dict(type="ResNet", depth=18, in_channels=1, stem_channels=4, base_channels=4, num_stages=1)
    cfg = tiny_config(folder, folder, "vbll")
    cfg.model.backbone = backbone | dict(out_indices=(0,), strides=(1,), dilations=(1,))
    cfg.model.decode_head.update(in_channels=[4], in_index=[0])
    cfg.model.data_preprocessor.update(mean=[120], std=[60])
    cfg.model.test_cfg = dict(mode="slide", crop_size=(40, 48), stride=(24, 30), blend=True)
    loader = dict(type="LoadImageFromFile", color_type="grayscale")
    cfg.test_dataloader.dataset.pipeline = [loader, *steps, dict(type="PackSegInputs")]
    cfg.dump(folder / "config.py")
    torch.save(perturb(MODELS.build(cfg.model)).state_dict(), folder / "model.pth")
    return folder / "config.py", folder / "model.pth"


def test_a_model_of_one_channel_takes_arrays_as_it_takes_files(tmp_path):
    model, colours = apis.Inferencer(*grey_model(tmp_path)), random_images(1, 50, 60)[0].numpy()
    for image in (colours, colours[..., 0]):
        save_image(image, tmp_path / "a.png")
        np.testing.assert_equal(model(image), model(tmp_path / "a.png"))


@pytest.mark.slow
@pytest.mark.onnx_export
def test_a_graph_resizes_scales_and_slides_as_predict_does(tmp_path):
    files = grey_model(tmp_path, dict(type="Resize", scale_factor=1.5))
    assert main(["export", *map(str, files), "--out", f"{tmp_path}/model.onnx", "--scale", "0.3"]) == 0
    session, model = onnxruntime.InferenceSession(tmp_path / "model.onnx"), apis.Inferencer(*files, scale=0.3)
    metadata = session.get_modelmeta().custom_metadata_map
    assert [metadata[key] for key in ("format_version", "scale", "left_out")] == ["3", "0.3", "[]"]
    for size in [(1, 1), (30, 70), (210, 233)]:
        image = random_images(1, *size).numpy()
        (labels, total), expected = session.run(["labels", "total"], dict(image=image)), model(image[0])
        assert np.mean(labels[0] == expected["labels"]) > 0.999
        np.testing.assert_allclose(total[0], expected["total"], atol=1e-3)


@pytest.mark.slow
@pytest.mark.onnx_export
@pytest.mark.parametrize("keep_labels", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_a_graph_of_labels_only_has_those_of_predict(tmp_path, keep_labels):
    files = grey_model(tmp_path)
    cfg = Config.fromfile(files[0])
    cfg.model.keep_labels = keep_labels
    cfg.dump(files[0])
    assert main(["export", *map(str, files), "--out", f"{tmp_path}/model.onnx", "--labels-only"]) == 0
    image = random_images(1, 70, 90).numpy()
    (labels,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, dict(image=image))
    assert len(np.unique(labels)) > 1 and np.mean(labels[0] == apis.Inferencer(*files)(image[0])["labels"]) > 0.999
    # The estimator is in the graph only if it can change a label.
    assert (b"NonZero" in (tmp_path / "model.onnx").read_bytes()) != keep_labels


@pytest.mark.onnx_export
def test_a_step_that_the_graph_cannot_do_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="has CLAHE"):
        apis.export(*grey_model(tmp_path, dict(type="CLAHE")), tmp_path / "model.onnx")


def graph_of_grey_levels(*_):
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
