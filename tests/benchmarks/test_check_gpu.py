"""The command that checks a GPU machine, as far as a CPU can run it."""

import sys
import time

import pytest
from helpers import NARROW

import check_gpu
from gpu import parts, precision, training
from mmseg_vbll.inference.loading import read_checkpoint
from speed.subjects import Subjects
from speed.training import step_config


def python(code):
    # Without `site`, it starts in milliseconds.
    return [sys.executable, "-S", "-c", code]


def writing(path):
    return f"open({str(path)!r}, 'w').write('work\\ta|b\\n')"


def test_a_part_that_fails_keeps_its_rows_and_the_later_parts_run(tmp_path, capsys):
    fails = python(f"{writing(tmp_path / 'training.tsv')}; raise MemoryError('no room')")
    passes = python(writing(tmp_path / "speed.tsv"))
    assert not check_gpu.check(dict(training=fails, speed=passes), tmp_path, "Card", 600)
    report = (tmp_path / "report.md").read_text("utf-8")
    row, failed, last, passed = report.splitlines()[4:]
    assert "**Failed**, exit status 1: MemoryError: no room (see training.log)" in failed
    assert (row, last) == (r"| Training | work | a\|b |", r"| Speed | work | a\|b |")
    assert passed.endswith("| Passed |") and capsys.readouterr().out == report
    assert check_gpu.check(dict(speed=python("")), tmp_path, "Card", 600)
    assert "work" not in (tmp_path / "report.md").read_text("utf-8")


def test_a_row_is_reported_while_its_part_still_runs(tmp_path):
    waits = f"import time\nwhile 'work' not in open({str(tmp_path / 'report.md')!r}).read(): time.sleep(0.05)"
    assert check_gpu.check(dict(speed=python(f"{writing(tmp_path / 'speed.tsv')}\n{waits}")), tmp_path, "Card", 60)


def test_a_part_that_hangs_is_stopped(tmp_path):
    failure = check_gpu.run_part(python("import time; time.sleep(600)"), tmp_path / "log", 0.05, lambda: None)
    assert failure.startswith("stopped at its limit")


@pytest.mark.parametrize(("words", "message"), [(["--checkpoint", "a.pth"], "not exist"), ([], "sees no GPU")])
def test_a_missing_file_or_a_missing_gpu_is_refused_at_once(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["check_gpu.py", *words])
    with pytest.raises(SystemExit):
        check_gpu.main()
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_the_tests_are_reported_file_by_file(tmp_path, monkeypatch):
    (tmp_path / "test_a.py").write_text("def test_good(): pass\ndef test_bad(): assert False")
    (tmp_path / "test_b.py").write_text("def test_good(): pass")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(parts, "_REPOSITORY", tmp_path)
    monkeypatch.setitem(parts._CHOSEN_TESTS, "cpu", [])
    rows = []
    with pytest.raises(RuntimeError, match="status 1, and 2 tests passed"):
        rows.extend(parts.pytest_rows("cpu"))
    assert rows == [("`test_bad`", "failed"), ("`test_a.py`", "1 passed, 1 failed"), ("`test_b.py`", "1 passed")]


@pytest.mark.parametrize("amp", [False, True])
def test_stock_mmseg_is_timed_with_our_optimiser_clipping_and_precision(amp):
    ours, stock = (step_config(Subjects(None, None, "cpu"), bayesian, 64, amp) for bayesian in (True, False))
    assert ours.optim_wrapper == stock.optim_wrapper and stock.optim_wrapper.clip_grad
    assert stock.optim_wrapper.type.startswith("Amp") == amp and "vbll" not in stock.default_hooks


@pytest.mark.slow
def test_every_part_runs_on_the_trained_posterior_with_its_width(tmp_path, monkeypatch):
    def narrow(make_config):
        def make(*args, **kwargs):
            (cfg := make_config(*args, **kwargs)).merge_from_dict(NARROW)
            return cfg

        return make

    monkeypatch.setattr(training, "demo_config", narrow(training.demo_config))
    monkeypatch.setattr(Subjects, "config", narrow(Subjects.config))
    weights, rows = tmp_path / "trained.pth", {}
    with pytest.raises(RuntimeError, match="Too few steps"):
        parts.main("training", "cpu", weights, "", tmp_path, "0")
    assert not weights.exists()
    for part in ("training", "speed", "precision", "profile"):
        parts.main(part, "cpu", weights, "", tmp_path, time.time() + 600)
        rows[part] = [line.split("\t")[1] for line in (tmp_path / f"{part}.tsv").read_text("utf-8").splitlines()]
    assert [row[:12] for row in rows["training"][:2]] == ["1 of 4 steps", "4 of 4 steps"]
    assert rows["speed"][2].startswith("a width") and "width.factor" in read_checkpoint(weights)["state_dict"]
    assert [len(rows[part]) for part in ("speed", "precision", "profile")] == [5, 3, 2]

    monkeypatch.setattr(precision, "_training", lambda *_: iter([("float16", "nan", False)]))
    monkeypatch.setattr(precision, "_prediction", lambda *_: iter([]))
    with pytest.raises(RuntimeError, match="Too far from float32: float16"):
        list(precision.precision_rows(Subjects(None, None, "cpu")))
