import os
import subprocess
import sys

import pytest
from helpers import REPO


@pytest.mark.parametrize(
    ("command", "given", "expected"),
    [
        (["mmseg-vbll", "train"], {}, "PASSIVE"),
        (["-u", "-m", "mmseg_vbll", "fit", "-m"], {}, "PASSIVE"),
        ([REPO / "tools/train.py"], {}, "PASSIVE"),
        (["mmseg-vbll"], dict(OMP_WAIT_POLICY="ACTIVE"), "ACTIVE"),
        (["mmseg-vbll"], dict(GOMP_SPINCOUNT="5"), "None"),
        (["-m", "mine", "mmseg_vbll"], {}, "None"),
    ],
)
def test_only_the_command_sets_openmps_wait_policy_and_before_torch_loads(command, given, expected, tmp_path):
    """The stand-ins end the process at the first import that would load OpenMP."""
    stand_in = "import os\nprint(os.environ.get('OMP_WAIT_POLICY'), flush=True)\nos._exit(0)"
    for name in ("torch.py", "mmseg.py"):
        (tmp_path / name).write_text(stand_in)
    (tmp_path / "mine").mkdir()
    for name in ("mmseg-vbll", "mine/__init__.py"):
        (tmp_path / name).write_text("from mmseg_vbll.cli import main")
    env = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    env |= given | dict(PYTHONPATH=os.pathsep.join(map(str, (tmp_path, REPO))))
    assert (
        subprocess.check_output([sys.executable, *command], cwd=tmp_path, env=env, text=True).strip() == expected
    )
