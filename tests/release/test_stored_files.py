"""Files that the first release wrote still open, and give the same results."""

import json
import shutil
from pathlib import Path

import mmseg
import numpy as np
import onnxruntime
import pytest
import stored_files
import torch
from helpers import run, table_of
from mmengine.runner import Runner
from PIL import Image
from releases import FIRST, run_with_release, stored_by
from stored_training import assert_resumes_as_the_release_does, assert_same_weights

from mmseg_vbll import apis
from mmseg_vbll.engine import add_training_hooks
from mmseg_vbll.errors import ConfigError

pytestmark = pytest.mark.slow
TOLERANCE = dict(atol=1e-5, rtol=1e-5)


@pytest.fixture(scope="module")
def stored(request):
    return stored_by(FIRST, stored_files, request.config.cache)


@pytest.mark.parametrize("name", stored_files.MODELS)
def test_a_checkpoint_predicts_what_it_did(stored, name):
    released = torch.load(stored / "predictions.pth", weights_only=True)[name]
    assert len(released) >= 3 and all(values.float().std() > 1e-4 for values in released.values())
    found = stored_files.predictions(stored, name)
    torch.testing.assert_close({field: found[field] for field in released}, released, **TOLERANCE)


def test_a_training_resumes(stored, tmp_path, capsys):
    assert_resumes_as_the_release_does(stored, tmp_path)
    assert "resumed epoch: 0, iter: 2" in capsys.readouterr().out
    optimizer = torch.load(tmp_path / "iter_4.pth", weights_only=True)["optimizer"]
    assert {int(state["step"]) for state in optimizer["state"].values()} == {4}


def init_arguments(stored, work_dir):
    options = [f"{key}={value}" for key, value in stored_files.INIT_OPTIONS.items()]
    return [str(stored / "init.py"), "--work-dir", str(work_dir), "--cfg-options", *options]


def test_an_init_config_trains_to_the_same_weights(stored, tmp_path):
    apis.train(init_arguments(stored, tmp_path))
    assert_same_weights(tmp_path / "iter_2.pth", stored / "init/iter_2.pth")


def test_under_a_bare_runner_an_init_config_is_refused_until_it_has_our_hooks(stored, tmp_path):
    with pytest.raises(ConfigError, match="VBLLHook"):
        Runner.from_cfg(stored_files.init_config(stored, tmp_path / "refused")).train()
    cfg = stored_files.init_config(stored, tmp_path)
    add_training_hooks(cfg)
    Runner.from_cfg(cfg).train()
    assert_same_weights(tmp_path / "iter_2.pth", stored / "init/iter_2.pth")


def test_under_mmsegs_own_script_the_advised_line_is_enough(stored, tmp_path):
    script = Path(mmseg.__file__).parent / ".mim/tools/train.py"
    run(script, *init_arguments(stored, tmp_path), "default_hooks.vbll.type=VBLLHook")
    assert_same_weights(tmp_path / "iter_2.pth", stored / "init/iter_2.pth")


@pytest.mark.parametrize("folder", ["run", "labelled_run"])
def test_predict_continues_a_run(stored, tmp_path, folder):
    released, out = stored / folder, shutil.copytree(stored / folder, tmp_path / "out")
    labelled = folder == "labelled_run"
    assert stored_files.predict(stored, out, labelled).reused == 2

    # As if the run had stopped before its second image.
    for path in out.glob("*/1.*"):
        path.unlink()
    result = stored_files.predict(stored, out, labelled)
    assert (result.images, result.reused, result.failed) == (2, 1, {})
    assert np.array_equal(*(np.array(Image.open(root / "labels/1.png")) for root in (out, released)))
    with np.load(out / "maps/1.npz") as found, np.load(released / "maps/1.npz") as expected:
        for name in expected:
            np.testing.assert_allclose(found[name], expected[name], **TOLERANCE)
    for name, row in table_of(released).items():
        assert row.items() <= table_of(out)[name].items()
    if labelled:
        metrics = json.loads((released / "metrics.json").read_text())
        assert {name: result.metrics[name] for name in metrics} == pytest.approx(metrics, abs=1e-5)


def test_pick_reads_a_run(stored, tmp_path):
    run = shutil.copytree(stored / "run", tmp_path / "run")
    assert sorted(apis.pick(run, 2, "training", tmp_path / "drafts").names) == ["0", "1"]


@pytest.mark.onnx_export
@pytest.mark.exhaustive
def test_a_new_onnx_file_can_replace_the_released_one(stored, tmp_path):
    model = [str(stored / "wrapper" / name) for name in ("config.py", "model.pth")]
    run_with_release(FIRST, f"from mmseg_vbll import apis; apis.export(*{model}, 'model.onnx')", tmp_path / "old")
    apis.export(*model, tmp_path / "model.onnx")
    image = np.asarray(Image.open(stored / "data/test/0.png"))[None]
    new, old = (onnxruntime.InferenceSession(root / "model.onnx") for root in (tmp_path, tmp_path / "old"))
    new_metadata, old_metadata = (session.get_modelmeta().custom_metadata_map for session in (new, old))
    del old_metadata["mmseg_vbll_version"]
    assert "classes" in old_metadata and old_metadata.items() <= new_metadata.items()
    # Callers may take the outputs by position.
    names = [output.name for output in old.get_outputs()]
    assert [output.name for output in new.get_outputs()][: len(names)] == names
    for found, expected in zip(new.run(names, {"image": image}), old.run(names, {"image": image}), strict=True):
        np.testing.assert_allclose(found, expected, strict=True, **TOLERANCE)
