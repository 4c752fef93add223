"""`train` and `test`, mmseg's own scripts, and the launchers."""

import csv
import logging
import os
import re
import socket
import sys
import warnings
from pathlib import Path

import mmseg
import numpy as np
import pytest
import torch
from helpers import NARROW, NO_VAL, REPO, as_first_release, run, tiny_config, with_stock_datasets
from mmengine import Config
from mmengine.logging import MMLogger

from mmseg_vbll import apis

STOCK = Path(mmseg.__file__).parent / ".mim/tools"


def scores(log):
    return [float(re.findall(rf"{name}: ([\d.]+)", log)[-1]) for name in ("mIoU", "NLL") if f"{name}: " in log]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def process_state():
    current = MMLogger.get_current_instance()
    logs = current, current.level, logging.root.level, logging.getLogRecordFactory(), dict(vars(MMLogger))
    return dict(os.environ), list(sys.argv), list(warnings.filters), logs


def test_train_and_test_complete_the_config_and_leave_the_process_as_it_was(trained, data_root, tmp_path, capsys):
    """`trained` has already made torch import what it loads lazily, some of which adds warning filters."""
    config = tmp_path / "old.py"
    as_first_release(tiny_config(data_root, tmp_path / "work", **NO_VAL)).dump(config)
    flags = [
        "--cfg-options",
        "default_hooks.uncertainty.test_images=0",
        "model.data_preprocessor.bgr_to_rgb=False",
    ]
    before = process_state()
    apis.train([str(config), "--cfg-options", "train_cfg.max_iters=1"])
    apis.test([str(config), str(tmp_path / "work/iter_1.pth"), *flags])
    assert process_state() == before
    # Each run has its own visualiser, though both have one name.
    assert len(list(tmp_path.glob("work/*/vis_data/config.py"))) == 2
    log = capsys.readouterr().out
    assert log.count("added to the config: default_hooks.vbll.type=VBLLHook") == 2 and "Without VBLL" not in log
    saved = Config.fromfile(tmp_path / "work/old.py")
    assert (saved.train_cfg.type, saved.train_cfg.max_iters) == ("SafeIterBasedTrainLoop", 1)


IMPORT = """
import logging, os, warnings
from mmengine.logging import MMLogger
import mmseg_vbll.apis, mmseg_vbll.cli

assert "filter" not in vars(MMLogger) and logging.getLogRecordFactory() is logging.LogRecord
assert "TORCH_FORCE_WEIGHTS_ONLY_LOAD" not in os.environ
assert "OMP_WAIT_POLICY" not in os.environ
print([rule for rule in warnings.filters if "mm" in str(rule[3])])
"""


@pytest.mark.slow
def test_the_import_hides_no_warnings():
    assert run("-c", IMPORT).strip() == "[]"


@pytest.mark.slow
def test_spawned_workers_load_a_stock_dataset(data_root, tmp_path):
    options = {"env_cfg.mp_cfg.mp_start_method": "spawn", "train_dataloader.num_workers": 1}
    with_stock_datasets(tiny_config(data_root, tmp_path, **NO_VAL | options)).dump(tmp_path / "config.py")
    assert "Saving checkpoint at 4" in run(STOCK / "train.py", tmp_path / "config.py")


@pytest.mark.slow
def test_the_untouched_stock_scripts_run_the_manuals_config(data_root, tmp_path):
    """The config has an `mmseg::` base. Only its data and its size are changed here."""
    manual = (REPO / "docs/configuration.md").read_text(encoding="utf-8")
    (snippet,) = (
        block for block in re.findall(r"```python\n(.*?)```", manual, re.S) if "mmseg::segformer" in block
    )
    small = tiny_config(data_root, tmp_path)
    for name in ("train_dataloader", "val_dataloader", "test_dataloader"):
        snippet += f"{name} = {dict(small[name].to_dict(), _delete_=True)!r}\n"
    config = tmp_path / "mine.py"
    config.write_text(snippet + f"tta_pipeline = {small.to_dict()['tta_pipeline']!r}\n")
    flags = ["--work-dir", tmp_path, "--cfg-options", *(f"{key}={value}" for key, value in NARROW.items())]
    flags += [
        "model.backbone.init_cfg=None",
        "model.decode_head.num_classes=11",
        "model.data_preprocessor.size=48,64",
    ]

    log = run(STOCK / "train.py", config, *flags, "train_cfg.max_iters=2")
    assert "|D| = 6,000" in log and "clipping to norm" in log
    log = run(STOCK / "test.py", config, tmp_path / "iter_2.pth", "--tta", "--out", tmp_path / "stock", *flags)
    assert 0 < scores(log)[0] <= 100
    assert len(list(tmp_path.glob("stock/*.png"))) == len(list(tmp_path.glob("*/uncertainty/test/maps/*"))) == 3


@pytest.mark.slow
def test_two_processes_warm_up_the_head(trained_stock, data_root, tmp_path):
    options = {
        "load_from": str(trained_stock.checkpoint),
        "model.head_warmup_iters": 2,
        "find_unused_parameters": True,
    }
    tiny_config(data_root, tmp_path, **options).dump(tmp_path / "config.py")
    run(REPO / "tools/dist_train.sh", tmp_path / "config.py", 2, env=dict(PORT=free_port()))
    before, after = (
        torch.load(path)["state_dict"] for path in (trained_stock.checkpoint, tmp_path / "iter_4.pth")
    )
    name = "backbone.layers.0.0.projection.weight"
    assert 0 < (after[name] - before[name]).abs().max() < 0.01


@pytest.mark.slow
def test_two_processes_train_and_test_as_one_does(data_root, tmp_path, capsys):
    """Both splits have an odd length. An unused parameter would stop the second step."""
    config, checkpoint = tmp_path / "config.py", tmp_path / "iter_4.pth"
    tiny_config(data_root, tmp_path, **{"train_dataloader.dataset.indices": 5}).dump(config)
    log = run(REPO / "tools/dist_train.sh", config, 2, env=dict(PORT=free_port()))
    assert "GPU number: 2" in log and "|D| = 5,000" in log

    def flags(name):
        return ["--cfg-options", f"default_hooks.uncertainty.out_dir={tmp_path / name}"]

    log = run(REPO / "tools/dist_test.sh", config, checkpoint, 2, *flags("two"), env=dict(PORT=free_port()))
    apis.test([str(config), str(checkpoint), *flags("one")])
    (miou, nll), alone = scores(log), scores(capsys.readouterr().out)
    assert (miou, nll) == (pytest.approx(alone[0], abs=0.02), pytest.approx(alone[1], abs=2e-4))
    with (tmp_path / "two/test/scores.csv").open(encoding="utf-8-sig") as table:
        assert sorted(row["name"] for row in csv.DictReader(table)) == ["'0", "'1", "'2"]
    for index in range(3):
        one, two = (np.load(tmp_path / f"{name}/test/maps/{index}.npz")["total"] for name in ("one", "two"))
        np.testing.assert_allclose(one, two, atol=1e-3)
