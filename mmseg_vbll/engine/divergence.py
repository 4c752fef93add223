"""Stop a training run that has diverged, and carry one through the steps that mixed precision skips."""

import math
from collections.abc import Mapping

import torch
from mmengine.hooks import CheckpointHook, EMAHook
from mmengine.runner import Runner
from torch import Tensor, nn

from mmseg_vbll.compat.deferred_log import read_together
from mmseg_vbll.engine.checkpoint_hook import CHECKPOINTS_KEPT
from mmseg_vbll.errors import TrainingError

# Steps between two looks at the losses. A look makes the host wait for the GPU.
_INTERVAL = 20
# A skipped step changes no weight, so after this many in a row the weights are the cause, and not the batch.
_MAX_SKIPPED = 20
_AMP_ADVICE = "Lower the learning rate, leave out --amp, or add --cfg-options optim_wrapper.dtype=bfloat16."


class _RunningStatistics:
    """Keeps the last finite running statistics of a model's BatchNorm layers.

    GradScaler shields only the parameters. One overflow would leave these NaN for good, and so every prediction.
    """

    def __init__(self, model: nn.Module) -> None:
        named = model.named_buffers()
        self._buffers = [values for name, values in named if name.endswith((".running_mean", ".running_var"))]
        self._finite = torch.cat(self._buffers) if self._buffers else None

    def repair(self) -> None:
        if self._finite is not None:
            current = torch.cat(self._buffers)
            self._finite = current.where(current.isfinite(), self._finite)
            torch._foreach_copy_(self._buffers, self._finite.split([len(values) for values in self._buffers]))


class DivergenceGuard:
    """Collects each step's losses, and reads them at intervals and before anything is saved."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        scaler = getattr(runner.optim_wrapper, "loss_scaler", None)
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        # One for each model, since an averaged copy may be kept on another device.
        models = [runner.model, *(hook.ema_model for hook in runner.hooks if isinstance(hook, EMAHook))]
        self._statistics = [_RunningStatistics(model) for model in models] if self._scaler else []
        self._unread: dict[int, dict[str, Tensor]] = {}
        self._skipped_in_a_row = 0

    def step(self, outputs: Mapping[str, Tensor]) -> None:
        """Take what `train_step` returned."""
        runner = self._runner
        terms = {name: torch.as_tensor(value).detach() for name, value in outputs.items() if "loss" in name}
        self._unread[runner.iter + 1] = terms
        for statistics in self._statistics:
            statistics.repair()
        saves = any(
            hook.every_n_train_iters(runner, hook.interval, hook.save_begin)
            for hook in runner.hooks
            if isinstance(hook, CheckpointHook) and not hook.by_epoch
        )
        if saves or len(self._unread) >= _INTERVAL or runner.iter + 1 == runner.max_iters:
            self.check()

    def check(self) -> None:
        """Raise TrainingError if the steps since the last check show that the run has diverged."""
        unread, self._unread = self._unread, {}
        numbers = iter(read_together([value for terms in unread.values() for value in terms.values()]))
        for step, terms in unread.items():
            losses = {name: next(numbers) for name in terms}
            if diverged := [f"{name} is {value}" for name, value in losses.items() if not math.isfinite(value)]:
                # The first is the total, which says less than its terms.
                self._skip_or_stop(f"step {step}, where {', '.join(diverged[1:] or diverged)}")
            else:
                self._skipped_in_a_row = 0
        # Each overflow, also of a gradient alone, halves the scale. Below 1, small gradients round to 0.
        if unread and self._scaler and (scale := self._scaler.get_scale()) < 1:
            raise TrainingError(
                f"Training stopped at step {max(unread)}: so many steps overflowed that the loss scale fell to "
                f"{scale:.2g}. {CHECKPOINTS_KEPT} {_AMP_ADVICE}"
            )

    def _skip_or_stop(self, place: str) -> None:
        if not self._scaler:
            raise TrainingError(f"Training stopped at {place}. {CHECKPOINTS_KEPT} Lower the learning rate first.")
        self._skipped_in_a_row += 1
        if self._skipped_in_a_row >= min(_MAX_SKIPPED, self._runner.max_iters):
            raise TrainingError(
                f"Training stopped at {place}, after {self._skipped_in_a_row} such steps in a row. "
                f"{CHECKPOINTS_KEPT} {_AMP_ADVICE}"
            )
        self._runner.logger.warning(f"Mixed precision skipped {place}.")
