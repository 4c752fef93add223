"""Which tests see a GPU, and which are skipped for a missing package."""

import os
import shutil
import subprocess
import sys

import pytest
from helpers import REPO

FILES = {
    # These stand in for the slow imports. `timm` is there, and the other optional packages are not.
    "shared_fixtures.py": "import sys; sys.modules.update(sklearn=None, onnx=None, playwright=None)",
    "torch.py": "import os, types\n"
    "cuda = types.SimpleNamespace(is_available=lambda: os.environ['CUDA_VISIBLE_DEVICES'] == '0')",
    "timm.py": "",
    "page/conftest.py": "import playwright.sync_api",
    "page/test_page.py": "def test_page(): pass",
    "test_top.py": "from sklearn.metrics import f1_score",
    "test_all.py": """
import os, subprocess, sys, pytest
CODE = "import os; print(os.environ['CUDA_VISIBLE_DEVICES'], end='')"
def seen(): return subprocess.check_output([sys.executable, "-S", "-c", CODE], text=True)
def test_plain(): assert seen() == "-1"
@pytest.mark.cuda
def test_gpu(): assert seen() == "0"
def test_inside(): import onnx.helper
def test_ours(): raise ImportError("export needs onnx and onnxscript, which this environment lacks.")
def test_broken(): import timm.layers
def test_mistyped(): import nmupy
""",
}


@pytest.mark.parametrize(
    ("markers", "expected"),
    [("not slow", "2 failed, 1 passed, 5 skipped"), ("cuda or not slow", "1 passed, 7 skipped")],
)
def test_only_cuda_tests_see_the_gpu_and_only_absent_extras_cause_skips(markers, expected, tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    for name in ("conftest.py", "optional_packages.py"):
        shutil.copy(REPO / "tests" / name, tmp_path)
    env = os.environ | dict(CUDA_VISIBLE_DEVICES="0", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTHONPATH=str(tmp_path))
    command = [sys.executable, "-m", "pytest", "-q", "--import-mode=importlib", "-m", markers]
    printed = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stdout
    assert printed.splitlines()[-1].startswith(expected), printed
