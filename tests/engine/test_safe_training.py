"""Saving and resuming through the real Runner, with kills, full disks and diverged steps."""

import errno
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import NO_VAL, tiny_config
from mmengine.fileio import LocalBackend
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmseg_vbll import apis
from mmseg_vbll.cli import main
from mmseg_vbll.datasets import CamVidDataset
from mmseg_vbll.errors import ConfigError, DataError, TrainingError
from mmseg_vbll.io.atomic import lock_folder

KEEP_ONE = {"default_hooks.checkpoint.max_keep_ckpts": 1}
WEIGHTS_ONLY = {"default_hooks.checkpoint.save_optimizer": False}
STOCK_LOOP = {"train_cfg.type": "IterBasedTrainLoop"}
KILLED_WHILE_SAVING = """
import os, pathlib, signal, sys
import mmseg_vbll.apis
from mmengine.fileio import LocalBackend

put = LocalBackend.put

def put_half(self, data, path):
    put(self, data[: len(data) // 2] if "iter_4" in str(path) else data, path)
    if "iter_4" in str(path):
        os.kill(os.getpid(), signal.SIGKILL)

LocalBackend.put = put_half
mmseg_vbll.apis.train(sys.argv[1:])
"""


class Steps(Hook):
    """Notes each step's images, and calls `act` before a step."""

    def __init__(self, act=None):
        self.images, self.act = {}, act

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.images[runner.iter] = [Path(sample.img_path).name for sample in data_batch["data_samples"]]
        if self.act:
            self.act(runner)


def train(data_root, work_dir, act=None, variant="het-vbll", **options):
    runner, steps = Runner.from_cfg(tiny_config(data_root, work_dir, variant, **options)), Steps(act)
    runner.register_hook(steps)
    runner.train()
    return steps.images


def rates(data_root, work_dir, **options):
    """Train, and return the learning rate of each step."""
    seen = {}

    def note(runner):
        seen[runner.iter] = runner.optim_wrapper.optimizer.param_groups[0]["lr"]

    train(data_root, work_dir, note, **NO_VAL | options)
    return seen


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("*.pth*"))


@pytest.mark.slow
def test_a_kill_while_saving_leaves_the_last_checkpoint_and_resume_finds_it(data_root, tmp_path):
    tiny_config(data_root, tmp_path, **KEEP_ONE).dump(tmp_path / "config.py")
    killed = subprocess.run(
        [sys.executable, "-c", KILLED_WHILE_SAVING, tmp_path / "config.py"], capture_output=True
    )
    assert killed.returncode == -signal.SIGKILL, killed.stderr[-2000:]
    assert [name.endswith(".part") or name for name in checkpoints(tmp_path)] == ["iter_2.pth", True]
    # A kill can also fall between the opening and the writing of this file.
    (tmp_path / "last_checkpoint").write_text("")
    assert list(train(data_root, tmp_path, resume=True, **KEEP_ONE)) == [2, 3]
    assert checkpoints(tmp_path) == ["iter_4.pth"]


@pytest.mark.parametrize("variant", ["het-vbll", None])
@pytest.mark.parametrize("failing", ["iter_4", "best_mIoU_iter_4"])
def test_a_failed_write_loses_no_checkpoint(failing, variant, data_root, tmp_path, monkeypatch):
    put = LocalBackend.put

    def fill_the_disk(self, data, path):
        put(self, data[:99] if Path(path).name.startswith(failing) else data, path)
        if Path(path).name.startswith(failing):
            raise OSError(errno.ENOSPC, "No space left on device")

    def make_the_best_easy_to_beat(runner):
        runner.message_hub.update_info("best_score", -1)

    monkeypatch.setattr(LocalBackend, "put", fill_the_disk)
    options = KEEP_ONE | WEIGHTS_ONLY | {"default_hooks.checkpoint.save_best": "mIoU", "train_cfg.val_interval": 2}
    # Turning off the data checks must leave safe saving on.
    options |= {f"{split}_dataloader.dataset.check": False for split in ("train", "val")}
    with pytest.raises(TrainingError, match=f"{failing}.pth could not be written.*No space"):
        train(data_root, tmp_path, make_the_best_easy_to_beat, variant, **options)
    assert checkpoints(tmp_path) == ["best_mIoU_iter_2.pth", "iter_2.pth" if failing == "iter_4" else "iter_4.pth"]
    assert all(torch.load(path, weights_only=True)["state_dict"] for path in tmp_path.glob("*.pth"))


@pytest.mark.parametrize("spoiled", ["loss", "gradient"])
def test_a_step_that_is_not_finite_stops_training_and_is_not_saved(spoiled, data_root, tmp_path):
    def spoil(runner):
        head = runner.model.decode_head
        if runner.iter == 3 and spoiled == "loss":
            head.posterior.noise.weights.prior_variance.zero_()
        elif runner.iter == 3:
            head.conv_seg.bias.register_hook(lambda gradient: gradient * torch.nan)

    cause = "step 4, where decode.loss_kl_noise is nan" if spoiled == "loss" else "iter_4.pth is not saved"
    with pytest.raises(TrainingError, match=cause):
        train(data_root, tmp_path, spoil, **KEEP_ONE | WEIGHTS_ONLY | NO_VAL)
    assert checkpoints(tmp_path) == ["iter_2.pth"]


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_resume_goes_on_with_the_images_that_were_next(workers, data_root, tmp_path, capsys):
    options = {"train_dataloader.num_workers": workers, "train_dataloader.persistent_workers": bool(workers)}
    options |= NO_VAL
    straight = train(data_root, tmp_path, **options)
    (tmp_path / "iter_4.pth").unlink()
    assert train(data_root, tmp_path, resume=True, **options) == {step: straight[step] for step in (2, 3)}
    assert not re.search("Nothing is trained|has changed|base learning rate", capsys.readouterr().out)
    assert train(data_root, tmp_path, resume=True, **options) == {}
    assert re.search(
        r"Nothing is trained.*max_iters=4.*--work-dir.*load_from=\S+iter_4.pth", capsys.readouterr().out
    )


def test_a_lengthened_run_in_a_copied_folder_takes_the_new_schedule_and_its_own_checkpoint(data_root, tmp_path):
    def poly(steps):
        return {"train_cfg.max_iters": steps, "param_scheduler": [dict(type="PolyLR", end=steps, by_epoch=False)]}

    rates(data_root, tmp_path / "short", **poly(2))
    shutil.copytree(tmp_path / "short", tmp_path / "copy")
    (tmp_path / "short/iter_2.pth").write_text("another run's")
    expected = {step: 1e-3 * (1 - step / 3) for step in (2, 3)}
    assert rates(data_root, tmp_path / "copy", resume=True, **poly(4)) == pytest.approx(expected)


@pytest.mark.parametrize("factor", [None, 0.5])
def test_a_resumed_run_takes_a_changed_learning_rate_and_says_so(factor, data_root, tmp_path, capsys):
    schedule = dict(param_scheduler=factor and [dict(type="ExponentialLR", gamma=factor, end=9, by_epoch=False)])
    rates(data_root, tmp_path, **schedule, **{"train_cfg.max_iters": 2})
    found = rates(data_root, tmp_path, resume=True, **schedule, **{"optim_wrapper.optimizer.lr": 0.008})
    assert found == pytest.approx({step: 0.008 * (factor or 1) ** step for step in (2, 3)})
    assert "base learning rate is 0.001, and the config's is 0.008" in capsys.readouterr().out


def test_an_epoch_based_run_with_one_cycle_saves_and_resumes(data_root, tmp_path):
    options = {
        "default_hooks.checkpoint": dict(by_epoch=True, interval=1),
        "param_scheduler": [dict(type="OneCycleLR", eta_max=0.01, total_steps=6, pct_start=0.5, by_epoch=False)],
    }

    def run(**more):
        loop = dict(_delete_=True, type="SafeEpochBasedTrainLoop", max_epochs=2)
        return rates(data_root, tmp_path, train_cfg=loop, **options | more)

    with pytest.raises(ConfigError, match=r"never ends.*DefaultSampler"):
        run()
    options["train_dataloader.sampler.type"] = "DefaultSampler"
    straight = run()
    assert len(straight) == 6 and straight[2] == pytest.approx(0.01)
    (tmp_path / "epoch_2.pth").unlink()
    assert run(resume=True) == {step: straight[step] for step in (3, 4, 5)}
    assert torch.load(tmp_path / "epoch_2.pth", weights_only=True)["meta"]["iter"] == 6


def test_a_second_run_in_one_folder_is_refused_before_it_writes(data_root, tmp_path):
    folder = tmp_path / "work"
    tiny_config(data_root, folder).dump(tmp_path / "second.py")

    def start_another(runner):
        apis.train([str(tmp_path / "second.py")])

    with pytest.raises(DataError, match="Another run is writing"):
        train(data_root, folder, start_another, **NO_VAL)
    assert not (folder / "second.py").exists()
    # The failed run has released the lock.
    with lock_folder(folder), pytest.raises(DataError, match="Another run is writing"):
        train(data_root, folder, **NO_VAL | STOCK_LOOP)
    assert checkpoints(folder) == []


def test_a_new_run_replaces_no_checkpoint_and_another_model_is_not_resumed(trained, data_root, tmp_path, capsys):
    folder, other_data = tmp_path / "work", shutil.copytree(data_root, tmp_path / "other")
    for path in other_data.glob("*/*.png"):
        path.write_bytes(path.read_bytes() + b"\0")
    # The first run dies before it has saved anything.
    with pytest.raises(ZeroDivisionError):
        train(data_root, folder, lambda runner: 1 / 0, **NO_VAL)
    train(data_root, folder, load_from=str(trained.checkpoint), **NO_VAL, **{"train_cfg.max_iters": 2})
    files = {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    config = tmp_path / next(folder.glob("*.py")).name
    tiny_config(data_root, folder, load_from=str(folder / "iter_2.pth"), **NO_VAL).dump(config)
    assert main(["train", str(config)]) == 2 and "Add --resume" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in files} == files
    for options, cause in [
        (dict(resume=False, **STOCK_LOOP), r"iter_2\.pth is from an earlier run"),
        (dict(variant="vbll"), "another model: its weights"),
        (dict(load_from=str(trained.checkpoint.with_name("iter_2.pth"))), "did not start from"),
        ({"train_dataloader.dataset.data_root": str(other_data)}, "it learned from"),
    ]:
        with pytest.raises(DataError, match=cause):
            train(data_root, folder, **NO_VAL | dict(resume=True) | options)
    assert list(train(shutil.copytree(data_root, tmp_path / "copy"), folder, resume=True, **NO_VAL)) == [2, 3]


def test_a_bare_runner_that_is_refused_puts_the_folders_config_back(data_root, tmp_path):
    def run(rate):
        cfg = tiny_config(data_root, tmp_path, **NO_VAL, **{"optim_wrapper.optimizer.lr": rate})
        cfg.merge_from_dict({"train_cfg.max_iters": 1})
        cfg.visualizer.name = f"for rate {rate}"
        Runner.from_cfg(cfg).train()

    run(0.125)
    (config,) = tmp_path.glob("*.py")
    text = config.read_text()
    with pytest.raises(DataError, match="from an earlier run"):
        run(0.375)
    assert "0.125" in text and config.read_text() == text


def test_each_fitted_config_has_its_own_work_folder_and_an_old_run_is_found(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("one", "moved"):
        apis.fit(trained.config, trained.checkpoint, f"{name}/fitted")
    Path("moved").rename("two")

    def run(name, steps, *flags):
        options = [
            f"train_cfg.max_iters={steps}",
            *(f"{key}=None" for key in NO_VAL),
        ]
        apis.train([f"{name}/fitted/config.py", *flags, "--cfg-options", *options])

    run("one", 1, "--work-dir", "work_dirs/config")
    run("two", 1, "--resume")
    run("one", 2, "--resume")
    with pytest.raises(DataError, match="did not start from"):
        run("two", 9, "--resume", "--work-dir", str(shutil.copytree(trained.checkpoint.parent, "scratch")))
    assert checkpoints(tmp_path / "work_dirs/config") == ["iter_1.pth", "iter_2.pth"]
    assert checkpoints(tmp_path / "work_dirs/two/fitted/config") == ["iter_1.pth"]


@pytest.mark.parametrize("sampler", ["InfiniteSampler", "DefaultSampler"])
def test_resume_at_step_100000_loads_no_past_batch(sampler, trained, data_root, tmp_path, monkeypatch):
    saved, loads = torch.load(trained.checkpoint, weights_only=True), iter(range(4))
    saved["meta"]["iter"] = 100_000
    torch.save(saved, tmp_path / "iter_100000.pth")
    prepare = CamVidDataset.prepare_data
    # A fifth load raises StopIteration.
    monkeypatch.setattr(CamVidDataset, "prepare_data", lambda self, index: (next(loads), prepare(self, index))[1])
    options = {"train_cfg.max_iters": 100_002, "train_dataloader.sampler.type": sampler, "resume": True}
    assert list(train(data_root, tmp_path, **NO_VAL | options)) == [100_000, 100_001]
