"""What a new process imports and registers. .ci/smoke runs each command in a new process of a real install."""

import os
import subprocess
import sys

import pytest
from helpers import REPO, run
from interface import registered_classes

from mmseg_vbll import apis

HOST = {"torch", "mmseg", "mmengine", "mmcv"}
COMMANDS = ["demo", "teach", "init", "check", "fit", "predict", "pick", "decide", "export", "convert"]


def python(*arguments, cwd, **variables):
    """Run Python in `cwd`, whose modules come before the installed ones, without OpenMP's settings."""
    env = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    env |= variables | dict(PYTHONPATH=os.pathsep.join(map(str, (cwd, REPO))))
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=env, text=True, capture_output=True, timeout=280)


def imported_modules(*arguments, cwd):
    """Run the command, which must succeed, and return the names of the modules that it imported."""
    result = python("-X", "importtime", "-m", "mmseg_vbll", *arguments, cwd=cwd)
    assert result.returncode == 0, result.stderr[-3000:]
    lines = (line for line in result.stderr.splitlines() if line.startswith("import time:"))
    modules = {line.rpartition("|")[2].strip() for line in lines}
    assert "mmseg_vbll" in modules
    return modules


def replace_host(folder, source):
    for name in HOST:
        (folder / name).mkdir()
        (folder / name / "__init__.py").write_text(source)


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_imports_neither_torch_mmseg_nor_numpy(command, tmp_path):
    assert imported_modules(*command.split(), "--help", cwd=tmp_path) & {*HOST, "numpy"} == set()


def test_pick_and_decide_import_neither_torch_nor_mmseg(trained, data_root, tmp_path):
    apis.predict(trained.config, trained.checkpoint, data_root / "test", tmp_path / "run")
    pick = ["pick", "run", "--count", 2, "--for", "audit", "--out", "drafts"]
    decide = ["decide", "run", "--labels", "drafts", "--confirm", "--min-dice", 0.5]
    for command in (pick, decide):
        assert imported_modules(*command, cwd=tmp_path) & {*HOST, "matplotlib", "scipy.stats"} == set()
    assert (tmp_path / "run/areas.csv").is_file()


@pytest.mark.slow
def test_a_configs_import_registers_everything(tmp_path):
    """This process has imported every tested module, and so has registered whatever can be."""
    (tmp_path / "config.py").write_text("custom_imports = dict(imports=['mmseg_vbll'])")
    script = (
        "import mmengine, interface; mmengine.Config.fromfile('config.py'); print(*interface.registered_classes())"
    )
    printed = run("-c", script, cwd=tmp_path, env=dict(PYTHONPATH=os.pathsep.join(sys.path)))
    assert set(printed.split()) == set(registered_classes()) > {"HOOKS.VBLLHook", "MODELS.VBLLDepthHead"}


SPAWNING_COMMAND = """
import multiprocessing
import mmseg_vbll

if __name__ == "__main__":
    print("spawning", flush=True)
    worker = multiprocessing.get_context("spawn").Process()
    worker.start()
    worker.join()
"""


def test_a_spawned_worker_of_the_command_registers(tmp_path):
    replace_host(tmp_path, "import os\nprint('registering', flush=True)\nos._exit(0)")
    (tmp_path / "mmseg-vbll").write_text(SPAWNING_COMMAND)
    assert python("mmseg-vbll", "train", cwd=tmp_path).stdout.split() == ["spawning", "registering"]


@pytest.mark.parametrize("command", [["check", "config.py"], ["train", "config.py"]])
def test_a_broken_install_ends_a_command_with_the_fix(command, tmp_path):
    replace_host(tmp_path, "raise ImportError('libGL.so.1: cannot open shared object file')")
    result = python("-m", "mmseg_vbll", *command, cwd=tmp_path)
    assert result.returncode == 2
    assert "apt-get install libgl1" in result.stderr and "Traceback" not in result.stderr


LAYERS_ALONE = """
import sys
sys.modules.update(mmseg=None, mmengine=None, mmcv=None)

import torch
from mmseg_vbll.functional import predict
from mmseg_vbll.layers import KnowlesMinkaBound, VBLLClassifier

torch.manual_seed(0)
layer, bound, labels = VBLLClassifier(3, 3), KnowlesMinkaBound(), torch.arange(30) % 3
features = torch.eye(3)[labels]
for _ in range(30):
    layer.zero_grad()
    logits = layer(features)
    (sum(layer.kl_terms(logits).values()) / 1000 - bound(logits, labels).mean()).backward()
    for parameter in layer.parameters():
        parameter.data -= 0.5 * parameter.grad.clamp(-1, 1)
assert predict(layer(features)).labels.equal(labels)
"""


def test_the_layers_train_without_mmseg(tmp_path):
    result = python("-c", LAYERS_ALONE, cwd=tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("command", "given", "expected"),
    [
        (["mmseg-vbll", "train"], {}, "PASSIVE"),
        (["-u", "-m", "mmseg_vbll", "train", "-m"], {}, "PASSIVE"),
        ([REPO / "tools/train.py"], {}, "PASSIVE"),
        (["mmseg-vbll", "train"], dict(OMP_WAIT_POLICY="ACTIVE"), "ACTIVE"),
        (["mmseg-vbll", "train"], dict(GOMP_SPINCOUNT="5"), "None"),
        (["-m", "mine", "mmseg_vbll"], {}, "None"),
    ],
)
def test_only_the_command_sets_openmps_wait_policy_and_before_torch_loads(command, given, expected, tmp_path):
    replace_host(tmp_path, "import os\nprint(os.environ.get('OMP_WAIT_POLICY'), flush=True)\nos._exit(0)")
    (tmp_path / "mine").mkdir()
    for name in ("mmseg-vbll", "mine/__init__.py"):
        (tmp_path / name).write_text("from mmseg_vbll.cli import main\nmain()")
    assert python(*command, cwd=tmp_path, **given).stdout.strip() == expected
