"""Keeps a head's novelty in step with its features while they train. The head attaches this itself."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.dist import broadcast, is_main_process
from mmengine.hooks import EMAHook, Hook
from mmengine.runner import Runner
from torch import Tensor
from torch.nn.functional import grid_sample

#: How many pixels novelty learns from.
NOVELTY_PIXELS = 2**15
_MOST_STEPS = 200


def nearest_rows(maps: Sequence[Tensor], grid: Tensor, align_corners: bool) -> Tensor:
    """The maps' channels side by side, in a row for each point of an N×1×P×2 `grid_sample` grid."""
    read = (grid_sample(values, grid.to(values), "nearest", "border", align_corners) for values in maps)
    return torch.cat([values.float() for values in read], dim=1).movedim(1, -1).flatten(0, 2)


class NoveltyUpdate(Hook):
    """Collects features from the training batches, and refits novelty on each round of them.

    A round is a twentieth of the schedule, and at most 200 steps. The last one ends with the last step.
    """

    def __init__(self, head: Any, name: str) -> None:
        self._head, self._name = head, name
        self._rows: list[Tensor] = []
        self._labelled: list[Tensor] = []

    def before_train(self, runner: Runner) -> None:
        self._steps = min(max(runner.max_iters // 20, 1), _MOST_STEPS)
        # Its own generator, so that training draws the same random numbers with or without this.
        self._generator = torch.Generator(self._head.conv_seg.weight.device).manual_seed(runner.iter)
        self._head.observer = self._observe

    def after_train(self, runner: Runner) -> None:
        self._head.observer = None

    @torch.no_grad()
    def _observe(self, maps: Sequence[Tensor], labelled: Tensor) -> None:
        count = min(NOVELTY_PIXELS // (self._steps * len(labelled)) + 1, maps[0][0, 0].numel())
        grid = 2 * torch.rand(len(labelled), 1, count, 2, generator=self._generator, device=labelled.device) - 1
        self._rows.append(nearest_rows(maps, grid, self._head.align_corners))
        self._labelled.append(nearest_rows([labelled[:, None].float()], grid, False)[:, 0])

    @torch.no_grad()
    def after_train_iter(self, runner: Runner, **kwargs: Any) -> None:
        if not self._rows or (runner.iter > 0 and (runner.max_iters - runner.iter - 1) % self._steps):
            return
        rows = torch.cat(self._rows)
        # Mixed precision lets a step overflow now and then.
        rows = rows[(torch.cat(self._labelled) > 0) & rows.isfinite().all(1)]
        self._rows, self._labelled = [], []
        if len(rows) > 1 and is_main_process():
            self._head.fit_novelty(rows, rows.new_ones(len(rows)))
        for buffer in self._head.novelty.buffers():
            broadcast(buffer)
        # EMAHook's copy is the one that is tested and saved, and it may already have had its last update.
        for hook in runner.hooks:
            if isinstance(hook, EMAHook):
                averaged = hook.ema_model.module.get_submodule(self._name)
                averaged.novelty.load_state_dict(self._head.novelty.state_dict())
