"""Trains many small networks, each on all of its own points at once, until each has converged."""

import copy
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad_and_value, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import pad

_BETAS, _MAX_GRAD_NORM = (0.9, 0.999), 1.0


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    """Zeros widen the inputs and first layers of problems with fewer dimensions, which changes no output."""
    if not tensors[0].ndim:
        return torch.stack(list(tensors))
    width = max(tensor.shape[-1] for tensor in tensors)
    return torch.stack([pad(tensor.detach(), (0, width - tensor.shape[-1])) for tensor in tensors])


class FullBatchTrainer:
    """AdamW with clipping. Weight decay acts on a network's `hidden` layers.

    A network maps inputs, targets and a mask to its loss. The mask is 0 on the rows that pad the data to
    `most_points`, so that one compiled graph serves every fit.

    The first network's code runs for all, at every later `fit` too, which takes as many. So networks may differ
    only in their parameters, their buffers and their number of inputs. With `patience`, a network ends at its
    least loss once that has stood for so many epochs.
    """

    def __init__(self, most_points: int, patience: int | None, device: str, compiled: bool) -> None:
        self.most_points, self.patience, self.device, self.compiled = most_points, patience, device, compiled
        self._epoch: Callable[[dict[str, Tensor]], None] | None = None

    def _build_epoch(self, network: nn.Module, shapes: dict[str, torch.Size]) -> Callable:
        sizes, buffers = [shape.numel() for shape in shapes.values()], dict(network.named_buffers())

        def loss(own: dict[str, Tensor], fixed: dict[str, Tensor], *batch: Tensor) -> Tensor:
            return functional_call(network, (own, fixed), batch)

        def epoch(state: dict[str, Tensor]) -> None:
            weights, first, second = state["weights"], state["first"], state["second"]
            parts = zip(shapes.items(), weights.split(sizes, 1), strict=True)
            own = {name: part.view(-1, *shape) for (name, shape), part in parts}
            gradients, losses = vmap(grad_and_value(loss), randomness="different")(
                own, {name: state[name] for name in buffers}, state["inputs"], state["targets"], state["mask"]
            )
            gradient = torch.cat(
                [part.reshape(-1, size) for part, size in zip(gradients.values(), sizes, strict=True)], 1
            )
            gradient = gradient * (_MAX_GRAD_NORM / (gradient.norm(dim=1, keepdim=True) + 1e-6)).clamp(max=1)
            count = state["count"].add_(1)
            if self.patience:
                gained = (losses[:, None] < state["least"]) & (count - state["best_epoch"] <= self.patience)
                for name, new in dict(least=losses[:, None], best_epoch=count, best=weights).items():
                    state[name].copy_(new.where(gained, state[name]))
            # Written out, so that the compiler fuses it with the clipping.
            mean = first.lerp_(gradient, 1 - _BETAS[0]) / state["first_sum"]
            square = second.lerp_(gradient.square(), 1 - _BETAS[1]) / state["second_sum"]
            weights.sub_(state["rate"] * (mean / (square.sqrt() + 1e-8) + state["decay"] * weights))
            # Adam's 1 − βᵗ. As a power, it would be computed again for every weight.
            for name, beta in zip(("first_sum", "second_sum"), _BETAS, strict=True):
                state[name].mul_(beta).add_(1 - beta)

        return epoch

    def _compile(self, epoch: Callable, state: dict[str, Tensor]) -> Callable:
        # Tracing first leaves the compiler a plain graph, with no vmap in it.
        with torch.device(self.device):
            graph = make_fx(epoch)({name: values.clone() for name, values in state.items()})
        return torch.compile(graph, dynamic=False)

    def _padded(self, tables: Sequence[Tensor]) -> Tensor:
        return _stack([pad(table, (0, 0, 0, self.most_points - len(table))) for table in tables])

    def _until_converged(self, state: dict[str, Tensor], epochs: int) -> None:
        assert self._epoch is not None
        epoch = functools.partial(self._epoch, state)
        if self.device == "cuda":
            # Launching an epoch's kernels one by one takes longer than running them.
            self._epoch({name: values.clone() for name, values in state.items()})
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                epoch()
            epoch = functools.partial(graph.replay)
        for count in range(1, epochs + 1):
            epoch()
            if self.patience and count % self.patience == 0 and state["best_epoch"].max() <= count - self.patience:
                break

    def fit(
        self,
        networks: Sequence[nn.Module],
        data: Sequence[tuple[Tensor, Tensor]],
        epochs: int,
        learning_rate: float,
        weight_decay: float,
    ) -> list[int]:
        """Train each network on its inputs and targets. Returns the epochs kept."""
        trained = [
            {name: part for name, part in each.named_parameters() if part.requires_grad} for each in networks
        ]
        stacked = {name: _stack([each[name] for each in trained]) for name in trained[0]}
        shapes = {name: values.shape[1:] for name, values in stacked.items()}
        weights = torch.cat([values.flatten(1) for values in stacked.values()], 1)
        decayed = torch.cat(
            [torch.full((size.numel(),), name.startswith("hidden.")) for name, size in shapes.items()]
        )
        column = torch.zeros(len(networks), 1)
        state = dict(
            weights=weights,
            best=weights.clone(),
            first=torch.zeros_like(weights),
            second=torch.zeros_like(weights),
            first_sum=column + (1 - _BETAS[0]),
            second_sum=column + (1 - _BETAS[1]),
            count=column.clone(),
            best_epoch=column.clone(),
            least=column + torch.inf,
            rate=column + learning_rate,
            decay=weight_decay * decayed,
            inputs=self._padded([inputs for inputs, _ in data]),
            targets=self._padded([targets for _, targets in data]),
            mask=self._padded([torch.ones_like(targets) for _, targets in data])[..., 0],
        )
        state |= {
            name: _stack([each.get_buffer(name) for each in networks]) for name, _ in networks[0].named_buffers()
        }
        state = {name: values.to(self.device) for name, values in state.items()}
        if self._epoch is None:
            epoch = self._build_epoch(copy.deepcopy(networks[0]).to(self.device), shapes)
            self._epoch = self._compile(epoch, state) if self.compiled else epoch
        self._until_converged(state, epochs)
        weights, ends = (
            state[name] for name in (("best", "best_epoch") if self.patience else ("weights", "count"))
        )
        for parameters, row in zip(trained, weights.cpu(), strict=True):
            for (name, shape), part in zip(
                shapes.items(), row.split([size.numel() for size in shapes.values()]), strict=True
            ):
                parameters[name].data.copy_(part.view(shape)[..., : parameters[name].shape[-1]])
        return ends[:, 0].long().tolist()
