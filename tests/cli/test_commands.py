import re
import shutil

import numpy as np
import pytest
from helpers import run

from mmseg_vbll.cli import main


@pytest.mark.slow
def test_a_short_demo_learns_and_leaves_a_model_that_the_other_commands_take(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    printed = run("-m", "mmseg_vbll", "demo", "--steps", 80)
    miou = float(re.search(r"mIoU.*: ([\d.]+)", printed)[1])
    gravel, animal, ordinary = np.array(re.findall(r" ([\d.]+) +[\d.]+ +(-?[\d.]+)$", printed, re.M), float)
    assert miou > 60 and gravel[0] > 1.5 * ordinary[0] and animal[1] > ordinary[1] + 1
    assert (tmp_path / printed.split("Open ")[1].strip()).is_file()
    assert len(list(tmp_path.glob("demo/panels/*.png"))) == 12
    assert '"raw_posterior": false' in (tmp_path / "demo/run.json").read_text()

    few = ["--cfg-options", "default_hooks.uncertainty.test_images=2"]
    assert main(["test", "demo/config.py", "demo/model.pth", *few]) == 0
    assert float(re.search(r"mIoU: ([\d.]+)", capsys.readouterr().out)[1]) == pytest.approx(miou, abs=0.06)
    assert len(list(tmp_path.glob("work_dirs/demo/config/*/uncertainty/test/maps/*"))) == 2


def test_exit_status_tells_all_done_from_some_and_none(trained, data_root, tmp_path, capsys):
    def status(*inputs):
        arguments = [trained.config, trained.checkpoint, *inputs, "--out", tmp_path / "out", "--overwrite"]
        return main(["predict", *map(str, arguments)])

    good, bad = shutil.copy(data_root / "test/0.png", tmp_path), tmp_path / "bad.png"
    bad.touch()
    assert [status(good), status(good, bad), status(bad), status(tmp_path / "absent")] == [0, 1, 2, 2]
    errors = capsys.readouterr().err
    assert "bad.png cannot be read" in errors and "absent does not exist" in errors
    assert "Traceback" not in errors


@pytest.mark.parametrize(("command", "flag"), [("train", "--amp"), ("test", "--tta")])
def test_help_is_the_stock_scripts(command, flag, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert flag in capsys.readouterr().out


def test_common_slips_end_in_a_message_and_no_traceback(trained, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "typo.py").write_text("steps = stpes")
    (tmp_path / "cut.pth").write_bytes(trained.checkpoint.read_bytes()[:5000])
    (tmp_path / "encoder.py").write_text("model = dict(type='EncoderDecoder', backbone=dict(type='ResNet'))")
    for arguments, cause in [
        (["fit", "encoder.py", "cut.pth", "--out", "out"], "--backbone"),
        (["train", "typo.py"], "typo.py is not a config"),
        (["check", "typo.py"], "stpes"),
        (["test", str(trained.config), "cut.pth", "--work-dir", "."], "cut.pth is damaged"),
    ]:
        assert main(arguments) == 2
        printed = capsys.readouterr().err
        assert cause in printed and "Traceback" not in printed
