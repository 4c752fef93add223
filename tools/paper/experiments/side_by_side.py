"""Trains many small networks as one batch of networks. One at a time, nearly all the time is overhead."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, stack_module_state, vmap
from torch.fx.experimental.proxy_tensor import make_fx

_MAX_GRAD_NORM = 1.0


def train_side_by_side(
    networks: Sequence[nn.Module],
    inputs: Tensor,
    targets: Tensor,
    *,
    epochs: int,
    batch_size: int,
    learning_rate: float,
    weight_decay: float,
    compiled: bool,
) -> Iterator[int]:
    """Train each network on its own rows with AdamW and clipping, and yield the count after each epoch.

    A network maps a batch and its targets to its loss. Weight decay acts on its `hidden` layers. The first
    one's code runs for all, so they may differ in parameters and buffers only. `inputs` and `targets` have a
    first dimension over the networks. An epoch leaves out the rows that do not fill a batch.
    """
    parameters, buffers = stack_module_state(list(networks))
    parameters = {name: values.detach() for name, values in parameters.items()}
    for index, network in enumerate(networks):
        for name, parameter in network.named_parameters():
            # A view, so that the networks follow the optimiser's steps.
            parameter.data = parameters[name][index]
    hidden = [values for name, values in parameters.items() if name.startswith("hidden.")]
    last = [values for name, values in parameters.items() if not name.startswith("hidden.")]
    groups = [dict(params=hidden, weight_decay=weight_decay), dict(params=last, weight_decay=0.0)]
    optimizer = torch.optim.AdamW(groups, learning_rate, fused=True)

    def clipped_gradients(own: dict[str, Tensor], fixed: dict[str, Tensor], *batch: Tensor) -> list[Tensor]:
        parts = grad(lambda own: functional_call(networks[0], (own, fixed), batch))(own).values()
        norm = torch.stack([part.square().sum() for part in parts]).sum().sqrt()
        return [part * (_MAX_GRAD_NORM / (norm + 1e-6)).clamp(max=1) for part in parts]

    def all_gradients(rows: Tensor) -> list[Tensor]:
        parts = vmap(clipped_gradients)(parameters, buffers, inputs[:, rows], targets[:, rows])
        # The fused optimiser reads gradients in memory order.
        return [part.contiguous() for part in parts]

    count = inputs.shape[1]
    batch_size = min(batch_size, count)
    gradients: Callable[[Tensor], list[Tensor]] = all_gradients
    if compiled:
        # Tracing first leaves the compiler a plain graph, with no vmap in it.
        gradients = torch.compile(make_fx(all_gradients)(torch.arange(batch_size)), dynamic=False)
    for epoch in range(epochs):
        for rows in torch.randperm(count)[: count - count % batch_size].split(batch_size):
            for values, gradient in zip(parameters.values(), gradients(rows), strict=True):
                values.grad = gradient
            optimizer.step()
        yield epoch + 1
