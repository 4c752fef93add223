"""The manual's links, and the names, files and command lines that it shows. Nothing here does a command's work."""

import argparse
import os
import re
import runpy
import sys
from pathlib import Path

import mmseg
import pytest
from helpers import REPO
from manual_helpers import PAGES, shell_commands
from mmengine import registry as engine
from mmseg.registry import DATASETS, HOOKS, METRICS, MODELS, TRANSFORMS

from mmseg_vbll.cli import main

FILES = [REPO / "README.md", REPO / "CHANGELOG.md", *sorted(REPO.glob("docs/*.md"))]
MANUAL = "\n".join(PAGES.values())
COMMANDS = shell_commands(MANUAL)


class Parsed(BaseException):
    """Ends a program once its arguments are parsed. No `except Exception` catches it."""


@pytest.fixture
def parse(monkeypatch):
    """A function that runs a program only until it has parsed the given arguments. It returns the parser."""
    parse_args = argparse.ArgumentParser.parse_args

    def stop(parser, *args):
        parse_args(parser, *args)
        raise Parsed(parser)

    def parse(program, arguments):
        monkeypatch.setattr(sys, "argv", [str(program), *arguments])
        with pytest.raises(Parsed) as stopped:
            main(arguments) if program == "mmseg-vbll" else runpy.run_path(str(program), run_name="__main__")
        return stopped.value.args[0]

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", stop)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    return parse


def anchors(path):
    headings = re.findall(r"^#+ (.+)", path.read_text("utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def named_files(text):
    """Return the configs and tools that a text names, with braces expanded as in a shell."""
    names = re.findall(r"(?<![\w/])(?:configs|tools|tests)/[\w/.{},-]+\.(?:py|sh)", text)
    files = set()
    for name in names:
        start, choices, end = re.fullmatch(r"([^{]*)\{?([^}]*)\}?(.*)", name).groups()
        files |= {REPO / f"{start}{choice}{end}" for choice in choices.split(",")}
    return files


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_links_and_named_files_exist(path):
    text, broken = path.read_text("utf-8"), []
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = path.parent / name if name else path
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{name}#{anchor}")
    assert broken == []
    assert [file for file in named_files(text) if not file.exists()] == []


def test_the_readme_links_to_every_page_and_every_picture_is_shown():
    assert [path for path in REPO.glob("docs/*.md") if f"(docs/{path.name})" not in PAGES["README.md"]] == []
    assert [path for path in REPO.glob("docs/images/*") if f"images/{path.name})" not in MANUAL] == []


def test_the_manual_names_every_config():
    configs = {path for path in REPO.glob("configs/*/*.py") if path.parent.name not in ("_base_", "demo")}
    assert configs - named_files(MANUAL) == set()


def test_the_manual_names_every_registered_type():
    registries = (DATASETS, HOOKS, METRICS, MODELS, TRANSFORMS, engine.HOOKS, engine.LOOPS)
    types = {name: kind for registry in registries for name, kind in registry.module_dict.items()}
    ours = {name for name, kind in types.items() if kind.__module__.startswith("mmseg_vbll.")}
    assert len(ours) > 30
    assert ours - set(re.findall(r"\w+", MANUAL)) == set()


def test_the_manual_names_every_command_and_flag(parse):
    parsers = parse("mmseg-vbll", ["demo"])._subparsers._group_actions[0].choices
    assert [name for name in parsers if f"mmseg-vbll {name}" not in MANUAL] == []
    flags = {flag for parser in parsers.values() for flag in parser._option_string_actions} - {"-h", "--help"}
    assert flags - set(re.findall(r"--[\w-]+", MANUAL)) == set()


def test_every_command_parses(parse):
    ours = [words[1:] for words in COMMANDS if words[0] == "mmseg-vbll"]
    ours += [words[words.index("mmseg_vbll") + 1 :] for words in COMMANDS if words[0] == "torchrun"]
    assert len(ours) > 25
    for name, *arguments in ours:
        if name in ("train", "test"):
            parse(Path(mmseg.__file__).parent / f".mim/tools/{name}.py", arguments)
        else:
            parse("mmseg-vbll", [name, *arguments])


@pytest.mark.slow
def test_every_benchmark_command_parses(parse):
    scripts = [words[1:] for words in COMMANDS if re.match(r"python tools/(benchmarks|paper)/", " ".join(words))]
    assert len(scripts) > 10
    for script, *arguments in scripts:
        # QM9's packages are in an extra of their own.
        if "qm9" not in script:
            parse(REPO / script, arguments)
