"""The manual's commands and snippets, as they are written there but for their placeholders."""

import re
import shlex
import shutil

import pytest
import torch
from dinov2_helpers import short_fits
from folder_helpers import write_pairs
from helpers import REPO, table_of

from mmseg_vbll import apis
from mmseg_vbll.apis.demonstration import command as demonstration
from mmseg_vbll.cli import main
from mmseg_vbll.cli.commands import _parser

PAGES = {path.name: path.read_text(encoding="utf-8") for path in [REPO / "README.md", *REPO.glob("docs/*.md")]}
# The default backbone would be downloaded.
QUICK = dict(init=["--backbone", "none", "--steps", "2"], predict=["--write", "maps,review", "--overwrite"])


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.S)


def commands(page):
    text = "".join(blocks(page, "bash")).replace("\\\n", "")
    return [shlex.split(line, comments=True) for line in re.findall(r"(?:^|&& )mmseg-vbll (.*)", text, re.M)]


def follow(page, **placeholders):
    for command in commands(page):
        words = [re.sub(r"iter_\w+", "iter_2", str(placeholders.get(word, word))) for word in command]
        # The tests' own tiny network stands in for DINOv2.
        quick = [] if "dinov2-small" in command else QUICK.get(words[0], [])
        quick = [str(placeholders["dinov2-small"])] if words[-1] == "--second-opinion" else quick
        if words[0] != "demo":
            assert main(words + quick) == 0, command


def test_every_command_parses_and_every_flag_is_in_the_manual():
    ours = [command for page in PAGES for command in commands(page) if command[0] not in ("train", "test")]
    assert len(ours) > 10 and all(_parser().parse_args(command) for command in ours)
    parsers = _parser()._subparsers._group_actions[0].choices.values()
    flags = {flag for parser in parsers for flag in parser._option_string_actions} - {"-h", "--help"}
    assert flags - set(re.findall(r"--[\w-]+", "".join(PAGES.values()))) == set()


def test_the_decisions_example_runs():
    names = {}
    exec(*blocks("decisions.md", "python"), names)
    assert 0 < names["accepted"].mean() < 1


def test_the_layers_example_runs():
    (example,) = (block for block in blocks("python.md", "python") if "VBLLClassifier" in block)
    names = {}
    exec(example, names)
    assert names["layer"].mean.weight.grad is not None
    assert names["result"].epistemic.shape == (2, 32, 32)


@pytest.mark.slow
def test_getting_started(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pairs(tmp_path / "data/cells")
    shutil.copytree("data/cells/images", "data/new")
    follow("getting-started.md")
    assert "mistake_rank" in table_of(tmp_path / "errors")["n0"] and (tmp_path / "review/index.html").is_file()


@pytest.mark.slow
@pytest.mark.parametrize(("page", "out"), [("README.md", "review"), ("fit.md", "maps")])
def test_the_ways_in(page, out, trained_stock, tiny_dinov2, data_root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images = dict.fromkeys(["IMAGES", "IMAGES..."], data_root / "test") | {"dinov2-small": tiny_dinov2.folder}
    with short_fits(decoder_steps=5):
        follow(page, CONFIG=trained_stock.config, CHECKPOINT=trained_stock.checkpoint, DATA=data_root, **images)
    assert len(table_of(tmp_path / out)) == 3


@pytest.mark.slow
def test_the_snippets_that_use_the_demo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(demonstration, "_SCENES", dict(train=4, test=1))
    apis.demo(steps=2)
    names = dict(images=torch.zeros(1, 3, 32, 32))
    for block in (*blocks("outputs.md", "python"), *blocks("python.md", "python")):
        exec(block, names)
    assert names["epistemic"].shape == names["from_array"]["total"].shape == (96, 160)
    assert names["noise_variance"].shape == (1, 7, 8, 8)
    follow("metrics.md")
    assert (tmp_path / "plots/reliability.png").is_file()
