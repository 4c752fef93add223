"""`torchrun` splits `predict` among two processes, which write one run."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import table_of

from mmseg_vbll.apis import predict

# Each process also notes which images it predicts.
NOTING = """
import os, sys
from mmseg_vbll.cli import main
from mmseg_vbll.inference.model import LoadedModel

predict = LoadedModel.predict_blocks

def noting(model, source, *arguments):
    # One write, so that the two processes' lines cannot mix.
    os.write(1, f"rank {os.environ['RANK']} takes {source.path.name}\\n".encode())
    return predict(model, source, *arguments)

LoadedModel.predict_blocks = noting
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.slow
def test_two_processes_continue_a_run_and_end_as_one_does(trained, data_root, tmp_path):
    images, masks = shutil.copytree(data_root / "train", tmp_path / "in"), data_root / "trainannot"
    files, split, whole = (trained.config, trained.checkpoint), tmp_path / "split", tmp_path / "whole"
    # The smallest file is dealt last, to the second process.
    (images / "5.png").write_bytes(b"no image")
    predict(*files, images / "0.png", split, labels=masks)
    shutil.copy(images / "0.png", images / "no_mask.png")
    (tmp_path / "noting.py").write_text(NOTING)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [tmp_path / "noting.py", "predict", *files, images, "--out", split, "--labels", masks]
    done = subprocess.run(
        [*launcher, "--nproc-per-node", "2", *command],
        env=os.environ | dict(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo"),
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 1, done.stderr
    assert done.stdout.count("Images done: 5 (1 reused). Failed: 2.") == 1, done.stderr
    taken = re.findall(r"rank (\d) takes (\S+)", done.stdout)
    assert {rank for rank, _ in taken} == {"0", "1"}
    assert sorted(name for _, name in taken) == ["1.png", "2.png", "3.png", "4.png"]

    alone = predict(*files, images, whole, labels=masks)
    assert table_of(split) == table_of(whole)
    assert json.loads((split / "metrics.json").read_text()) == pytest.approx(alone.metrics)
    run = json.loads((split / "run.json").read_text())
    assert run["complete"] and {failure["source"] for failure in run["failed"]} == set(alone.failed)
    assert len({tuple(sorted(p.relative_to(root) for p in root.rglob("*"))) for root in (split, whole)}) == 1
    np.testing.assert_equal(*(dict(np.load(root / "maps/4.npz")) for root in (split, whole)))


def test_a_program_under_torchrun_predicts_alone_unless_it_asks(trained, data_root, tmp_path, monkeypatch):
    for name, value in dict(TORCHELASTIC_RUN_ID="none", WORLD_SIZE="2", RANK="1", LOCAL_RANK="1").items():
        monkeypatch.setenv(name, value)
    result = predict(trained.config, trained.checkpoint, data_root / "test", tmp_path, outputs=[])
    assert (result.images, result.rank) == (3, 0)
