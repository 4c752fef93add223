"""Trains one network on minibatches. It saves after each epoch, and resumes from there."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import trange

_LEARNING_RATE, _WARM_UP = 1e-3, 0.05


def train(
    network: nn.Module,
    batch: Callable[[Tensor], tuple[Any, Tensor]],
    count: int,
    *,
    epochs: int,
    batch_size: int,
    weight_decay: float,
    checkpoint: Path,
    frozen_epochs: int = 0,
) -> None:
    """AdamW with clipping, a linear warm-up and a cosine decay. Leaves the network in eval mode.

    `batch` turns some of the `count` rows' numbers into inputs and targets, which the network maps to its loss.
    Weight decay acts on its `hidden` layers, which stay as they are for the first `frozen_epochs`.
    """
    hidden, device = network.get_submodule("hidden"), next(network.parameters()).device
    last = [values for name, values in network.named_parameters() if not name.startswith("hidden.")]
    groups = [dict(params=list(hidden.parameters()), weight_decay=weight_decay), dict(params=last, weight_decay=0)]
    optimizer = torch.optim.AdamW(groups, _LEARNING_RATE, fused=True)
    batch_size, done = min(batch_size, count), 0
    steps = count // batch_size
    if checkpoint.exists():
        saved = torch.load(checkpoint, device, weights_only=True)
        network.load_state_dict(saved["network"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["epochs"]
    checkpoint.parent.mkdir(parents=True, exist_ok=True)
    for epoch in trange(done, epochs, desc=checkpoint.stem, mininterval=10):
        # So that a resumed run draws what an unbroken one does, and every last layer meets the same batches.
        torch.manual_seed(epoch)
        network.train()
        hidden.train(epoch >= frozen_epochs).requires_grad_(epoch >= frozen_epochs)
        for step, rows in enumerate(torch.randperm(count, device=device)[: steps * batch_size].split(batch_size)):
            progress = (epoch + (step + 0.5) / steps) / epochs
            for group in optimizer.param_groups:
                group["lr"] = _LEARNING_RATE * min(progress / _WARM_UP, (1 + math.cos(math.pi * progress)) / 2)
            optimizer.zero_grad()
            network(*batch(rows)).backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
        state = dict(network=network.state_dict(), optimizer=optimizer.state_dict(), epochs=epoch + 1)
        torch.save(state, checkpoint.with_suffix(".part"))
        checkpoint.with_suffix(".part").replace(checkpoint)
    network.eval()
