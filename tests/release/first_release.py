"""Run a script with the code of the first release, which is taken from the git history."""

import io
import os
import subprocess
import sys
import zipfile
from pathlib import Path

COMMIT = "31689ed"
REPO = Path(__file__).parents[2]


def is_in_history():
    try:
        return subprocess.run(["git", "cat-file", "-e", COMMIT], cwd=REPO, capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def run_with_release(code, folder):
    """Unpack the release into `folder`, and run `code` there. It can import its test helpers, and these."""
    archive = subprocess.check_output(["git", "archive", "--format=zip", COMMIT], cwd=REPO)
    zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
    path = os.pathsep.join(map(str, [folder, folder / "tests", Path(__file__).parent]))
    guard = f"import mmseg_vbll; assert mmseg_vbll.__file__.startswith({str(folder)!r}), mmseg_vbll.__file__\n"
    env = {**os.environ, "PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(
        [sys.executable, "-c", guard + code], cwd=folder, env=env, text=True, capture_output=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
