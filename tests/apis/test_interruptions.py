"""A few of the trials of tools/benchmarks/interruptions.py."""

import functools
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from helpers import NO_VAL, tiny_config
from mmengine import Config

from interrupting import faults
from mmseg_vbll import apis
from mmseg_vbll.io.atomic import atomic_write

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /dev/full")


@pytest.fixture
def configs(data_root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for step in (2, 4):
        tiny_config(data_root, tmp_path / "work", step=step, **NO_VAL).dump(f"{step}.py")


@linux_only
def test_a_model_folder_is_all_old_or_all_new_after_a_kill_or_a_full_disk(configs, trained):
    def step_of_config_and_weights():
        apis.Inferencer("out/config.py", "out/model.pth", device="cpu")
        bias = (torch.load(path)["state_dict"]["decode_head.conv_seg.bias"] for path in ("out/model.pth", last))
        return Config.fromfile("out/config.py").step, 4 if torch.equal(*bias) else 2

    last = trained.checkpoint
    apis.fit("2.py", last.with_name("iter_2.pth"), "old", device="cpu")
    command = ["fit", "4.py", last, "--out", "out", "--overwrite", "--device", "cpu"]
    # Before the new files are whole; between the deletions of the old ones; between the moves of the new ones.
    for index, step in [(2, 2), (4, 4), (7, 4), (None, 2)]:
        shutil.copytree("old", "out", dirs_exist_ok=True)
        if index is None:
            outcome = faults.run(command, functools.partial(faults.fill_disk_at_file, 0))
            assert outcome.status == 2 and "Traceback" not in outcome.printed
            assert outcome.printed.endswith("No space left on device: 'out/model.pth'\n")
        else:
            assert faults.run(command, functools.partial(faults.kill_at_rename, index)).status == -signal.SIGKILL
        assert step_of_config_and_weights() == (step, step)
    assert sorted(path.name for path in Path("out").iterdir()) == [".mmseg-vbll.lock", "config.py", "model.pth"]


@linux_only
@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA does not survive a fork")
def test_train_on_a_full_disk_says_so_with_no_traceback(configs):
    outcome = faults.run(["train", "2.py"], functools.partial(faults.fill_disk_at_file, 0))
    assert outcome.status == 2 and "Traceback" not in outcome.printed
    assert "No space left on device: " in outcome.printed.splitlines()[-1]


def test_two_writers_of_one_file_do_not_mix(tmp_path):
    with atomic_write(tmp_path / "file") as slow:
        slow.write(b"the slow writer's")
        with atomic_write(tmp_path / "file") as quick:
            quick.write(b"quick")
        assert (tmp_path / "file").read_bytes() == b"quick"
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"the slow writer's"]
