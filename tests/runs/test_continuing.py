"""`predict` into a folder that already holds something."""

import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import save_image, table_of

from mmseg_vbll.apis import predict
from mmseg_vbll.errors import DataError
from mmseg_vbll.io.atomic import lock_folder
from mmseg_vbll.runs.folder import RunFolder

KILLED_WHILE_WRITING = """
import os, signal, sys
import numpy as np
from mmseg_vbll.cli import main

savez = np.savez_compressed

def save_half(file, **arrays):
    savez(file, **arrays)
    if "maps/2.npz." in file.name:
        file.truncate(500)
        os.kill(os.getpid(), signal.SIGKILL)

np.savez_compressed = save_half
main(sys.argv[1:])
"""


@pytest.fixture
def images(data_root, tmp_path):
    return shutil.copytree(data_root / "test", tmp_path / "in")


@pytest.fixture
def again(trained, images, tmp_path):
    def call(checkpoint=trained.checkpoint, inputs=images, out="out", **options):
        return predict(trained.config, checkpoint, inputs, tmp_path / out, **dict(outputs=["maps"]) | options)

    return call


@pytest.mark.slow
def test_a_killed_run_goes_on_and_ends_as_a_whole_one_does(again, trained, images, data_root, tmp_path):
    arguments = [trained.config, trained.checkpoint, images, "--out", tmp_path / "out", "--write", "maps"]
    command = [
        sys.executable,
        "-c",
        KILLED_WHILE_WRITING,
        "predict",
        *arguments,
        "--labels",
        data_root / "testannot",
    ]
    assert subprocess.run(command, capture_output=True).returncode == -signal.SIGKILL
    assert sorted(path.name for path in tmp_path.glob("out/maps/*.npz")) == ["0.npz", "1.npz"]

    continued, whole = (again(out=out, labels=data_root / "testannot") for out in ("out", "whole"))
    assert (continued.images, continued.reused, whole.reused) == (3, 2, 0)
    assert continued.metrics == pytest.approx(whole.metrics) and not list(tmp_path.rglob("*.part"))
    assert table_of(tmp_path / "out") == table_of(tmp_path / "whole")


def test_panels_keep_one_scale_across_an_interruption(again, images, tmp_path, monkeypatch):
    draw, scales = RunFolder.write_panel, []

    def interrupted_once(self, name, limits):
        scales.append(limits)
        if len(scales) == 2:
            raise KeyboardInterrupt
        return draw(self, name, limits)

    monkeypatch.setattr(RunFolder, "write_panel", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        again(outputs=["panels"])
    (images / "2.png").touch()
    assert again(outputs=["panels"]).reused == 2
    assert sorted(path.name for path in tmp_path.glob("out/panels/*")) == ["0.png", "1.png", "2.png"]
    assert scales == [json.loads((tmp_path / "out/run.json").read_text())["limits"]] * 4


def test_only_new_changed_and_lost_images_are_done_again(again, images, tmp_path):
    (images / "bad.png").touch()
    assert list(again().failed) == [str(images / "bad.png")]
    (images / "bad.png").unlink()
    shutil.copy(images / "0.png", images / "new.png")
    save_image(np.zeros((40, 40), np.uint8), images / "1.png")
    (tmp_path / "out/maps/2.npz").unlink()
    result = again()
    assert (result.images, result.reused, result.failed) == (4, 1, {})
    assert np.load(tmp_path / "out/maps/1.npz")["total"].shape == (40, 40)


def test_another_model_other_settings_and_other_files_are_never_mixed_in(
    again, trained, images, data_root, tmp_path
):
    saved = torch.load(trained.checkpoint, weights_only=True)
    torch.save(saved, tmp_path / "copy.pth")
    saved["state_dict"]["decode_head.conv_seg.bias"][0] += 1e-3
    torch.save(saved, tmp_path / "other.pth")
    again()
    before = {path: path.read_bytes() for path in tmp_path.glob("out/**/*.*")}
    for change, cause in [
        (dict(checkpoint=tmp_path / "other.pth"), "another model"),
        (dict(probs=True), "other settings"),
        (dict(whole_image=True), "other settings"),
        (dict(labels=data_root / "testannot"), "other settings"),
        (dict(inputs=data_root / "val"), "other inputs"),
    ]:
        with pytest.raises(DataError, match=f"{cause}.*--overwrite"):
            again(**change)
    assert before == {path: path.read_bytes() for path in tmp_path.glob("out/**/*.*")}
    assert again(tmp_path / "copy.pth").reused == 3

    shutil.copy(images / "0.png", images / "new.png")
    (tmp_path / "out/maps/new.npz").write_text("mine")
    with pytest.raises(DataError, match=r"new\.npz exists and is not from the earlier run"):
        again()
    assert again(tmp_path / "other.pth", overwrite=True).reused == 0


def test_inputs_may_move_or_go_and_edited_labels_are_kept(again, images, tmp_path):
    again(outputs=["labels"])
    moved = images.rename(tmp_path / "moved")
    (moved / "2.png").unlink()
    save_image(np.zeros((48, 64), np.uint8), tmp_path / "out/labels/1.png")
    assert again(inputs=moved, outputs=["labels"]).reused == 2 and (tmp_path / "out/labels/2.png").exists()
    edited = (tmp_path / "out/labels/1.png").read_bytes()
    (moved / "1.png").touch()
    assert "has been edited" in again(inputs=moved, outputs=["labels"]).failed[str(moved / "1.png")]
    assert (tmp_path / "out/labels/1.png").read_bytes() == edited


def test_a_second_run_in_the_folder_is_refused_while_the_first_writes(again, tmp_path, monkeypatch):
    finish = RunFolder.finish

    def start_another(*arguments):
        with pytest.raises(DataError, match="Another run is writing"):
            again(overwrite=True)
        monkeypatch.undo()
        return finish(*arguments)

    monkeypatch.setattr(RunFolder, "finish", start_another)
    assert again().images == len(list(tmp_path.glob("out/maps/*"))) == 3
    with lock_folder(tmp_path / "out"):
        assert RunFolder.finish is finish


def test_outputs_outlast_a_broken_link_and_one_more_folder_continues_the_run(again, images, data_root, tmp_path):
    target = (images / "0.png").rename(tmp_path / "target.png")
    (images / "0.png").symlink_to(target)
    again()
    away = target.rename(tmp_path / "away.png")
    assert "broken link" in again().failed[str(images / "0.png")] and (tmp_path / "out/maps/0.npz").exists()
    away.rename(target)
    result = again(inputs=[images, shutil.copytree(data_root / "val", tmp_path / "more")])
    assert (result.images, result.reused) == (6, 3)
    assert set(table_of(tmp_path / "out")) == {"'0", "'1", "'2", "more/0", "more/1", "more/2"}
