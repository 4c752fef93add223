"""Keep the values that a Runner logs on their device, until something reads the log.

mmengine reads each loss and the gradients' norm in every step, and each read makes the host wait for the GPU.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from mmengine.logging import HistoryBuffer, MessageHub
from mmengine.runner import Runner
from torch import Tensor

# The log is brought up to date after this many values, even if nothing reads it.
_MAX_PENDING = 1000


def read_together(values: Sequence[Tensor]) -> list[float]:
    """Return the number in each one-element tensor, with one copy to the host for each device and dtype."""
    kinds = defaultdict(list)
    for value in values:
        kinds[value.device, value.dtype].append(value.reshape(()))
    numbers = {kind: iter(torch.stack(alike).tolist()) for kind, alike in kinds.items()}
    return [next(numbers[value.device, value.dtype]) for value in values]


class _DeferringHub(MessageHub):
    """A MessageHub that queues tensors. Its readers see the same histories as those of mmengine's own."""

    pending: list[tuple[str, Tensor, int, bool]]

    def update_scalar(self, key: str, value: Any, count: int = 1, resumed: bool = True) -> None:
        if isinstance(value, Tensor):
            self.pending.append((key, value.detach().clone(), count, resumed))
            if len(self.pending) >= _MAX_PENDING:
                self.flush()
            return
        # A history that has both tensors and numbers must keep their order.
        self._flush_for(key)
        super().update_scalar(key, value, count, resumed)

    def get_scalar(self, key: str) -> HistoryBuffer:
        # The timer asks for its own history in every step, and mmengine's method would read `log_scalars`.
        self._flush_for(key)
        return self._log_scalars[key] if key in self._log_scalars else super().get_scalar(key)

    def _flush_for(self, key: str) -> None:
        if any(entry[0] == key for entry in self.pending):
            self.flush()

    def flush(self) -> None:
        pending, self.pending = self.pending, []
        numbers = read_together([value for _, value, _, _ in pending])
        for (key, _, count, resumed), number in zip(pending, numbers, strict=True):
            super().update_scalar(key, number, count, resumed)

    @property
    def log_scalars(self) -> dict:
        self.flush()
        return super().log_scalars

    def state_dict(self) -> dict:
        self.flush()
        return super().state_dict()


def defer_logging(runner: Runner) -> None:
    """Make the Runner's MessageHub queue its tensors, and hand it the gradients' norm unread."""
    hub, wrapper = runner.message_hub, runner.optim_wrapper
    if type(hub) is not MessageHub:
        return
    # A Runner takes no other class of hub, and its hooks and optimiser already hold this one.
    hub.__class__, hub.pending = _DeferringHub, []
    if getattr(wrapper, "clip_grad_kwargs", None):
        clip = wrapper.clip_func

        def clip_and_log(*args: Any, **kwargs: Any) -> None:
            # The wrapper would read a norm that was returned to it.
            if (norm := clip(*args, **kwargs)) is not None:
                hub.update_scalar(f"train/{wrapper.grad_name}", norm)

        wrapper.clip_func = clip_and_log
