"""Train the demo's SegFormer-B0 on generated scenes, so that a real posterior and its width are timed."""

import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from mmengine import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmseg_vbll.apis.demonstration import demo_config
from mmseg_vbll.compat.runner import restore_process_state
from mmseg_vbll.datasets.demo_scenes import write_scenes

#: By device, the steps and the scenes of each split. A CPU only rehearses.
_RUNS = dict(cuda=(400, dict(train=200, val=16)), cpu=(4, dict(train=4, val=2)))
# What is kept of the time limit, for validating and saving.
_RESERVED_SECONDS = 30


class _Deadline(Hook):
    def __init__(self, deadline: float) -> None:
        self.deadline = deadline

    def after_train_iter(self, runner: Runner, **_: Any) -> None:
        runner.train_loop.stop_training = time.time() > self.deadline


def _config(folder: Path, device: str) -> Config:
    (steps, scenes), rng = _RUNS[device], np.random.default_rng(0)
    for split, count in scenes.items():
        write_scenes(folder / "data", split, rng, count)
    cfg = demo_config(folder / "data", steps)
    cfg.work_dir = cfg.visualizer.name = str(folder / "work")
    cfg.train_cfg.val_begin, cfg.train_dataloader.num_workers = steps + 1, 0 if device == "cpu" else 4
    # A checkpoint gets its width and `unknown` from the validation images.
    cfg.val_dataloader, cfg.val_evaluator, cfg.val_cfg = cfg.test_dataloader, cfg.test_evaluator, {}
    cfg.val_dataloader.dataset.data_prefix = dict(img_path="images/val", seg_map_path="masks/val")
    cfg.default_hooks.checkpoint = None
    del cfg.default_hooks["uncertainty"]
    return cfg


def training_rows(weights: Path, device: str, deadline: float) -> Iterator[tuple[str, str]]:
    """Train until the schedule ends or `deadline` is near, and leave the model in `weights`."""
    with tempfile.TemporaryDirectory() as folder, restore_process_state():
        runner = Runner.from_cfg(_config(Path(folder), device))
        runner.register_hook(_Deadline(deadline - _RESERVED_SECONDS))
        start = time.monotonic()
        runner.train()
        yield "The demo's model", f"{runner.iter} of {runner.max_iters} steps in {time.monotonic() - start:.0f} s"
        # Early in training Σ is wider than any finished model's.
        if runner.iter < runner.max_iters / 2:
            raise RuntimeError("Too few steps for a realistic posterior. Raise --minutes, or give --checkpoint.")
        runner.save_checkpoint(folder, weights.name, save_optimizer=False, by_epoch=False)
        shutil.move(Path(folder, weights.name), weights)
        scores = runner.val()
        yield "On other scenes", f"mIoU {scores['mIoU']:.2f}, NLL {scores['NLL']:.3f}, ECE {scores['ECE']:.3f}"
