"""The Het-VBLL CamVid recipe at the frames' own resolution, for as many of its steps as the time allows."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmseg_vbll.inference.loading import packaged_config

_HEIGHT, _WIDTH = 360, 480
# Of the time limit, what is kept for the imports, for saving and for the test frames.
_RESERVED_SECONDS = 75
# Before this many steps, Σ is so wide that prediction takes a slower path than a trained model's.
_LEAST_STEPS = 500
# What a CPU does in place of the whole recipe.
_CPU_STEPS, _CPU_IMAGES = 4, dict(train=4, test=1)


class _Deadline(Hook):
    """Ends training after so many seconds."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.start, self.elapsed = seconds, 0.0, 0.0

    def before_train(self, runner: Runner) -> None:
        self.start = time.monotonic()

    def after_train_iter(self, runner: Runner, **_: Any) -> None:
        # Logging has just read the loss, so the device has finished the step.
        self.elapsed = time.monotonic() - self.start
        runner.train_loop.stop_training = self.elapsed > self.seconds


def _config(camvid: Path, work_dir: str, device: str) -> Config:
    cfg = Config.fromfile(packaged_config("segformer/segformer_mit-b0-het-vbll_1xb4-3k_camvid-180x240.py"))
    cfg.work_dir, cfg.model.data_preprocessor.size = work_dir, (_HEIGHT, _WIDTH)
    cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = cfg.default_hooks.checkpoint = None
    del cfg.default_hooks["uncertainty"]
    # mmengine keeps a visualizer by its name, with the folder that it first wrote to.
    cfg.visualizer.name = work_dir
    for split in ("train", "test"):
        loader = cfg[f"{split}_dataloader"]
        loader.dataset.data_root = str(camvid)
        loader.num_workers = 0 if device == "cpu" else min(os.cpu_count() or 1, 8)
        for step in loader.dataset.pipeline:
            step.update({"scale": (_WIDTH, _HEIGHT)} if "scale" in step else {})
            step.update({"crop_size": (_HEIGHT, _WIDTH)} if "crop_size" in step else {})
        if device == "cpu":
            loader.dataset.indices = _CPU_IMAGES[split]
    return cfg


def camvid_rows(camvid: Path, weights: Path, device: str, limit: float) -> Iterator[tuple[str, str]]:
    """Train and test within `limit` seconds, and leave the model in `weights` if it got far enough."""
    weights.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as work_dir:
        cfg, deadline = _config(camvid, work_dir, device), _Deadline(limit - _RESERVED_SECONDS)
        planned = cfg.train_cfg.max_iters
        cfg.train_cfg.max_iters = _CPU_STEPS if device == "cpu" else planned
        runner = Runner.from_cfg(cfg)
        runner.register_hook(deadline)
        runner.train()
        early = ", so the learning rate had not finished its schedule" if runner.iter < planned else ""
        yield (
            f"Het-VBLL, 4×{_HEIGHT}×{_WIDTH}",
            f"{runner.iter} of {planned} steps in {deadline.elapsed:.0f} s{early}",
        )
        if runner.iter >= _LEAST_STEPS:
            runner.save_checkpoint(work_dir, weights.name, save_optimizer=False, by_epoch=False)
            shutil.move(Path(work_dir, weights.name), weights)
        scores = runner.test()
        yield (
            f"On {len(runner.test_dataloader.dataset)} of the `test` frames",
            f"mIoU {scores['mIoU']:.2f}, NLL {scores['NLL']:.3f}, ECE {scores['ECE']:.3f}",
        )
