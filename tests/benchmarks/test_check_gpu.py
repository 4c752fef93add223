"""The command that checks a GPU machine, as far as a CPU can run it."""

import sys

import pytest
import torch

import check_gpu
from gpu import camvid, parts, precision
from speed.subjects import Subjects


def python(code):
    # Without `site`, it starts in milliseconds.
    return [sys.executable, "-S", "-c", code]


def test_a_part_that_fails_keeps_its_rows_and_the_later_parts_run(tmp_path):
    def writing(name):
        return f"open({str(tmp_path / name)!r}, 'w').write('work\\ta|b\\n')"

    fails = python(f"{writing('camvid.tsv')}; raise MemoryError('no room')")
    assert not check_gpu.check(dict(camvid=fails, speed=python(writing("speed.tsv"))), tmp_path, "Card", 600)
    failed, row, passed, last = (tmp_path / "report.md").read_text("utf-8").splitlines()[4:]
    assert "**Failed**, exit status 1: MemoryError: no room (see camvid.log)" in failed
    assert passed.endswith("| Passed |") and row == last == r"|  | work | a\|b |"
    assert check_gpu.check(dict(speed=python("")), tmp_path, "Card", 600)
    assert "work" not in (tmp_path / "report.md").read_text("utf-8")


def test_a_part_that_hangs_is_stopped(tmp_path):
    failure = check_gpu.run_part(python("import time; time.sleep(600)"), tmp_path / "log", 0.05)
    assert failure.startswith("stopped at its limit")


@pytest.mark.parametrize(
    ("words", "message"), [([], "has no trainannot folder"), (["--only", "speed"], "sees no GPU")]
)
def test_missing_data_or_a_missing_gpu_is_refused_at_once(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["check_gpu.py", *words])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        check_gpu.main()
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_training_stops_at_its_deadline_and_the_later_parts_run_with_or_without_its_weights(
    data_root, tmp_path, monkeypatch
):
    monkeypatch.setattr(camvid, "_HEIGHT", 48)
    monkeypatch.setattr(camvid, "_WIDTH", 64)
    monkeypatch.setattr(camvid, "_LEAST_STEPS", 1)
    monkeypatch.setattr(parts, "_CPU_SHRINK", 16)
    monkeypatch.setattr(precision, "_CPU_SIDE", 32)
    rows = {}
    for part in ("camvid", "precision", "speed"):
        if part == "speed":
            (tmp_path / "camvid.pth").unlink()
        parts.main(part, "cpu", data_root, tmp_path, "0")
        rows[part] = [line.split("\t")[1] for line in (tmp_path / f"{part}.tsv").read_text("utf-8").splitlines()]
    assert rows["camvid"][0].startswith("1 of 3000 steps") and rows["camvid"][1].startswith("mIoU")
    assert rows["precision"][0] == "CamVid's" and rows["speed"][0].startswith("random weights")
    assert (len(rows["precision"]), len(rows["speed"])) == (4, 6)

    monkeypatch.setattr(precision, "_training", lambda *_: iter([("float16", "nan", False)]))
    monkeypatch.setattr(precision, "_prediction", lambda *_: iter([]))
    with pytest.raises(RuntimeError, match="Too far from float32: float16"):
        list(precision.precision_rows(Subjects(None, None, "cpu")))
