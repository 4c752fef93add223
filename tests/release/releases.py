"""Run a script with the code of a release, which is taken from the git history."""

import functools
import gc
import hashlib
import io
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

FIRST, SECOND = "31689ed", "ba974bf"
REPO = Path(__file__).parents[2]


def is_in_history(commit):
    try:
        return subprocess.run(["git", "cat-file", "-e", commit], cwd=REPO, capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def skip_repeated_work():
    """In the release's process: format each config once, and keep the libraries out of garbage collection."""
    from mmengine.config import config

    format_code = config.FormatCode
    cached = functools.cache(lambda text, style: format_code(text, style_config=dict(style)))
    config.FormatCode = lambda text, style_config: cached(text, tuple(style_config.items()))
    gc.freeze()


def run_with_release(commit, code, folder):
    """Unpack the release into `folder`, and run `code` there. It can import its test helpers, and these."""
    archive = subprocess.check_output(["git", "archive", "--format=zip", commit], cwd=REPO)
    zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
    path = os.pathsep.join(map(str, [folder, folder / "tests", Path(__file__).parent]))
    preamble = (
        f"import mmseg_vbll; assert mmseg_vbll.__file__.startswith({str(folder)!r}), mmseg_vbll.__file__\n"
        "import releases; releases.skip_repeated_work()\n"
    )
    env = {**os.environ, "PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(
        [sys.executable, "-c", preamble + code], cwd=folder, env=env, text=True, capture_output=True
    )
    assert result.returncode == 0, result.stderr[-3000:]


def stored_by(commit, recipe, cache):
    """The files that the module's `make` writes, cached until it, torch or the checkout's path changes."""
    if not is_in_history(commit):
        pytest.skip(f"needs commit {commit} in the git history: git fetch --unshallow")
    sources = Path(recipe.__file__), Path(__file__).with_name("stored_training.py")
    text = "".join(path.read_text(encoding="utf-8") for path in sources) + torch.__version__ + __file__
    root = cache.mkdir(f"release-{hashlib.sha256(text.encode()).hexdigest()[:12]}").resolve()
    if not (root / "complete").exists():
        shutil.rmtree(root)
        code = f"import pathlib, {recipe.__name__} as recipe; recipe.make(pathlib.Path({str(root)!r}))"
        run_with_release(commit, code, root / "code")
        (root / "complete").touch()
    return root
