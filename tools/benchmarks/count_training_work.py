"""Count what a training step of SegFormer-B0 would cost a GPU, ours and stock mmseg's. It needs no GPU."""

import argparse
import copy
from unittest import mock

import torch
from mmengine import Config
from mmengine.runner import Runner
from torch.fx.experimental import _config as fx_config

from device_work import Work, counting
from speed.subjects import Subjects
from speed.training import ready_runner, step_config


def _count_optimizer(runner: Runner) -> Work:
    for parameter in runner.model.parameters():
        parameter.grad = torch.empty_like(parameter)
    # The first step makes the state.
    for _ in range(2):
        with counting() as work:
            runner.optim_wrapper.optimizer.step()
    runner.optim_wrapper.zero_grad()
    return work


def count_step(cfg: Config, batch: dict) -> tuple[Work, Work]:
    """Return the work of AdamW alone, and that of a whole step of the Runner."""
    # These are the defaults on CUDA.
    cfg = copy.deepcopy(cfg)
    cfg.optim_wrapper.optimizer.foreach = cfg.optim_wrapper.clip_grad.foreach = True
    with (
        # The meta device has no values to initialise, no generator, and is on no list of those with `foreach`.
        mock.patch.object(Runner, "_init_model_weights"),
        mock.patch("mmseg_vbll.engine.scorer_updates.torch", wraps=torch, Generator=lambda _: torch.Generator()),
        mock.patch("torch.nn.utils.clip_grad._device_has_foreach_support", lambda _: True),
        # Stock's accuracy indexes with a mask.
        fx_config.patch(meta_nonzero_assume_all_nonzero=True),
        ready_runner(cfg, "meta") as runner,
    ):
        optimizer = _count_optimizer(runner)
        with counting() as step:
            runner.train_loop.run_iter(batch)
    return optimizer, step


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    subjects = Subjects(None, None, "meta")
    print("| 1×1024×1024 | Operators in AdamW | In the whole step | GB moved | Waits |\n|---|---:|---:|---:|---:|")
    for name, bayesian in (("Ours", True), ("Stock mmseg", False)):
        optimizer, step = count_step(step_config(subjects, bayesian, 1024), subjects.batch(1, 1024, 1024, 19))
        counts = f"{optimizer.operators.total():,} | {step.operators.total():,} | {step.bytes.total() / 1e9:.1f}"
        print(f"| {name} | {counts} | {step.waits.total()} |")


if __name__ == "__main__":
    main()
