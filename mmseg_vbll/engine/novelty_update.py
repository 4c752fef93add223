"""Refit a head's novelty score during training, as its features change."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.dist import broadcast, is_main_process
from mmengine.hooks import EMAHook
from mmengine.runner import Runner
from torch import Tensor

from mmseg_vbll.fitting.feature_sampling import NOVELTY_PIXELS, nearest_rows

_MAX_INTERVAL = 200


class NoveltyUpdate:
    """Samples features from the training batches, and refits novelty on them at intervals.

    An interval is a twentieth of the schedule, and at most 200 steps. The last one ends with the last step.
    """

    def __init__(self, runner: Runner, name: str, head: Any) -> None:
        self._head, self._name = head, name
        self._rows: list[Tensor] = []
        self._labelled: list[Tensor] = []
        self._steps = min(max(runner.max_iters // 20, 1), _MAX_INTERVAL)
        # A separate generator leaves the random numbers of training unchanged.
        self._generator = torch.Generator(head.conv_seg.weight.device).manual_seed(runner.iter)
        head.observer = self._observe

    def close(self) -> None:
        self._head.observer = None

    @torch.no_grad()
    def _observe(self, maps: Sequence[Tensor], labelled: Tensor) -> None:
        count = min(NOVELTY_PIXELS // (self._steps * len(labelled)) + 1, maps[0][0, 0].numel())
        grid = 2 * torch.rand(len(labelled), 1, count, 2, generator=self._generator, device=labelled.device) - 1
        self._rows.append(nearest_rows(maps, grid, self._head.align_corners))
        self._labelled.append(nearest_rows([labelled[:, None].float()], grid, False)[:, 0])

    @torch.no_grad()
    def step(self, runner: Runner) -> None:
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
