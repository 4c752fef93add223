"""`predict` reads, predicts and writes at the same time, here with as many writers as it has on a GPU."""

import threading

import numpy as np
import pytest
import torch
from helpers import save_image

from device_work import counting
from mmseg_vbll.apis import predict
from mmseg_vbll.apis.prediction.background import Background
from mmseg_vbll.apis.prediction.run import PredictionRun
from mmseg_vbll.inference.arrays import to_block
from mmseg_vbll.inference.model import LoadedModel
from mmseg_vbll.models import UncertaintyEncoderDecoder
from mmseg_vbll.models.blocks import TensorBlock
from mmseg_vbll.runs.image_writer import ImageWriter

NAMES, PATIENCE = "abcdef", 60


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    for name in NAMES:
        save_image(rng.integers(0, 256, (40, 56, 3), dtype=np.uint8), tmp_path / f"in/{name}.png")

    def call(out, writers):
        monkeypatch.setattr(PredictionRun, "_writer_count", lambda _: writers)
        outputs = ["labels", "maps", "review"]
        return predict(trained.config, trained.checkpoint, tmp_path / "in", tmp_path / out, outputs=outputs)

    return call


def before_each(patch, owner, method, action):
    original = getattr(owner, method)
    patch.setattr(owner, method, lambda *given, **named: (action(*given), original(*given, **named))[1])


def files_in(root):
    """But for the zip files, which hold the time, and run.json, which holds the settings' paths."""
    skipped = (".npz", ".lock")
    paths = (path for path in root.rglob("*.*") if path.suffix not in skipped and path.name != "run.json")
    return {path.relative_to(root): path.read_bytes() for path in paths}


def test_the_stages_overlap_within_bounds_and_give_the_files_of_one_writer(run, tmp_path, monkeypatch):
    run("one", writers=1)
    opened, predicted, seen = [], [], []
    meeting = threading.Barrier(5, timeout=PATIENCE, action=lambda: seen.extend(opened))

    def on_open(_, path):
        opened.append(path.stem)
        if path.stem == "e":
            meeting.wait()

    def on_predict(*_):
        predicted.append(None)
        if len(predicted) == 4:
            meeting.wait()

    # These five must be under way at once: three images being written, the fourth predicted, and the fifth read.
    before_each(monkeypatch, LoadedModel, "open_image", on_open)
    before_each(monkeypatch, UncertaintyEncoderDecoder, "coarse", on_predict)
    before_each(monkeypatch, ImageWriter, "add", lambda writer, _: writer.name in "abc" and meeting.wait())
    assert run("three", writers=3).images == 6
    assert seen == list("abcde")
    assert files_in(tmp_path / "three") == files_in(tmp_path / "one")
    for name in NAMES:
        np.testing.assert_equal(*(dict(np.load(tmp_path / out / f"maps/{name}.npz")) for out in ("one", "three")))


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failure_in_one_writer_leaves_whole_images_and_the_run_continues(error, run, tmp_path, monkeypatch):
    def fail(writer, _):
        if writer.name == "b":
            raise error

    with monkeypatch.context() as patch, pytest.raises(type(error)):
        before_each(patch, ImageWriter, "add", fail)
        run("out", writers=3)
    # The error is seen when a fifth image needs b's thread. Those that were begun are finished.
    for kind in ("labels", "maps", "records"):
        assert sorted(path.stem for path in (tmp_path / "out" / kind).iterdir()) == list("acd")
    assert run("out", writers=3).reused == 3


def test_ctrl_c_waits_for_the_running_calls():
    interrupted, done = threading.Event(), []
    with pytest.raises(KeyboardInterrupt), Background(2) as background:
        for name in "ab":
            background.start(lambda name: interrupted.wait(PATIENCE) and done.append(name), name)
        threading.Timer(0.05, interrupted.set).start()
        raise KeyboardInterrupt
    assert sorted(done) == ["a", "b"]


def block_on(device):
    torch.manual_seed(0)
    logits, every = torch.randn(3, 8, 10), slice(0, None, 2)
    tensors = {name: torch.rand(1, 8, 10) for name in ("total", "aleatoric", "epistemic", "confidence")}
    tensors = {name: values.to(device) for name, values in (tensors | dict(labels=logits.argmax(0)[None])).items()}
    return TensorBlock(slice(0, 8), slice(0, 10), tensors, (every, every), logits[:, every, every].to(device))


def test_a_block_comes_back_from_a_gpu_with_one_wait(monkeypatch):
    block, waits = block_on("meta"), []
    monkeypatch.setattr(torch.cuda, "synchronize", waits.append)
    with counting() as work:
        arrived = to_block(block, "a.png")
    assert work.waits.total() + len(waits) == 1
    assert list(arrived.arrays) == list(block.tensors) and arrived.sampled_probs.shape == (3, 4, 5)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_block_from_a_busy_gpu_has_its_values_in_ordinary_memory():
    block, expected = block_on("cuda"), to_block(block_on("cpu"), "a.png")
    torch.cuda._sleep(10**8)
    arrived = to_block(block, "a.png")
    np.testing.assert_equal(arrived.arrays, expected.arrays)
    np.testing.assert_allclose(arrived.sampled_probs, expected.sampled_probs, atol=1e-6)
    assert not torch.from_numpy(arrived.arrays["total"]).is_pinned()
