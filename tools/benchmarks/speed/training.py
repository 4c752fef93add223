"""A training step, and the last layer's loss alone."""

import copy
from collections.abc import Callable, Iterator

import torch
import vbll
from mmengine.optim import OptimWrapper

from mmseg_vbll.layers import KnowlesMinkaBound, VBLLClassifier
from speed.measuring import Row, gibibytes, in_new_process, in_turns
from speed.subjects import Subjects

_PEER = "stock step with cross-entropy"
# Images and their side, in the order of the memory that they take.
_BATCHES = ((2, 512), (1, 1024))


def _step(subjects: Subjects, bayesian: bool, count: int, side: int) -> Callable[[], object]:
    model, batch = subjects.model(19, bayesian).train(), subjects.batch(count, side, side, 19)
    model.data_preprocessor.size = (side, side)
    clipping = dict(max_norm=1.0) if bayesian else None
    wrapper = OptimWrapper(torch.optim.AdamW(model.parameters(), 6e-5), clip_grad=clipping)
    return lambda: model.train_step(copy.deepcopy(batch), wrapper)


def _step_peaks(subjects: Subjects, bayesian: bool) -> list[float]:
    peaks = []
    for count, side in _BATCHES:
        step = _step(subjects, bayesian, count, side)
        # The second has the optimiser's state too.
        step(), step()
        peaks.append(gibibytes(subjects.device != "cpu"))
        del step
    return peaks


def step_time(subjects: Subjects, rounds: int, count: int, side: int) -> Row:
    times = in_turns({str(kind): _step(subjects, kind, count, side) for kind in (True, False)}, rounds)
    return f"Training step, {count}×{side}×{side}", times["True"], _PEER, times["False"], "s"


def step_rows(subjects: Subjects, rounds: int) -> Iterator[Row]:
    return (step_time(subjects, rounds, count, side) for count, side in _BATCHES)


def _features(device: str, side: int) -> tuple[torch.Tensor, torch.Tensor]:
    features = torch.rand(1, side, side, 256, device=device).movedim(-1, 1).requires_grad_()
    return features, torch.randint(19, (1, side, side), device=device)


def _loss(device: str, covariance: str, side: int = 128) -> Callable[[], None]:
    layer, bound = VBLLClassifier(256, 19, covariance=covariance).to(device), KnowlesMinkaBound().to(device)
    features, labels = _features(device, side)

    def work() -> None:
        logits = layer(features)
        torch.autograd.grad(
            sum(layer.kl_terms(logits).values()) / 3e6 - bound(logits, labels).mean(),
            [features, *layer.parameters(), *bound.parameters()],
        )

    return work


def _dense_extra(device: str) -> float:
    work = _loss(device, "dense")
    before = gibibytes(device != "cpu")
    work()
    return gibibytes(device != "cpu") - before


def loss_time(subjects: Subjects, rounds: int, side: int = 128) -> Row:
    peer = vbll.HetClassification(256, 19, 1 / 3e6, parameterization="diagonal").to(subjects.device)
    features, labels = _features(subjects.device, side)

    def theirs() -> None:
        peer(features.movedim(1, -1).flatten(0, 2)).train_loss_fn(labels.flatten()).backward()

    times = in_turns(dict(ours=_loss(subjects.device, "diagonal", side), theirs=theirs), rounds)
    work = f"Het-VBLL's loss and its gradient, {side}×{side}×256 features"
    return work, times["ours"], "`vbll`, diagonal", times["theirs"], "s"


def loss_rows(subjects: Subjects, rounds: int) -> Iterator[Row]:
    yield loss_time(subjects, rounds)


def training_memory_rows(subjects: Subjects, rounds: int) -> Iterator[Row]:
    peaks = [in_new_process(_step_peaks, subjects, kind) for kind in (True, False)]
    for (count, side), ours, stock in zip(_BATCHES, *peaks, strict=True):
        yield f"Training step, {count}×{side}×{side}", ours, _PEER, stock, "GiB"
    extra = in_new_process(_dense_extra, subjects.device)
    yield "What the loss adds with a dense covariance, 128×128×256 features", extra, "", None, "GiB"
