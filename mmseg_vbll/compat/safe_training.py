"""Keep a training run from losing its work. A Bayesian head and our datasets both ask for this."""

import math
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmseg_vbll.compat.checkpoints import KEPT, save_checkpoints_whole
from mmseg_vbll.compat.resuming import QuickResume, resume_from_latest
from mmseg_vbll.errors import TrainingError


class FiniteLoss(Hook):
    """mmengine trains on with a NaN loss, and replaces good checkpoints with spoiled ones."""

    def after_train_iter(self, runner: Runner, outputs: dict | None = None, **kwargs: Any) -> None:
        # mmengine's own logging has just read these from the device, so this waits for nothing.
        terms = {name: float(value.detach()) for name, value in (outputs or {}).items() if "loss" in name}
        spoiled = [f"{name} is {value}" for name, value in terms.items() if not math.isfinite(value)]
        if spoiled:
            # The sum comes first, and says nothing that its terms do not.
            raise TrainingError(
                f"Training stopped at step {runner.iter + 1}, where {', '.join(spoiled[1:] or spoiled)}. {KEPT} "
                "Lower the learning rate first, or train without --amp."
            )


def guard_training(runner: Runner) -> None:
    """Call this in `Runner.train`, before it loads a checkpoint. A second call does nothing."""
    if any(isinstance(hook, FiniteLoss) for hook in runner.hooks):
        return
    runner.register_hook(FiniteLoss())
    runner.register_hook(QuickResume())
    save_checkpoints_whole(runner)
    resume_from_latest(runner)
