"""A training step, and the last layer's loss alone."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from mmengine import Config
from mmengine.runner import IterBasedTrainLoop, Runner

from mmseg_vbll.apis.demonstration import demo_config
from mmseg_vbll.compat.runner import restore_process_state
from mmseg_vbll.datasets.demo_scenes import write_scenes
from mmseg_vbll.layers import KnowlesMinkaBound, VBLLClassifier
from speed.measuring import Row, gibibytes, in_new_process, in_turns
from speed.subjects import Subjects

_PEER = "stock step with cross-entropy"
#: Images and their side, in the order of the memory that they take.
BATCHES = ((2, 512), (1, 1024))
# On a GPU, steps are timed this many at once, so that the host can run ahead as it does in training.
_GPU_STEPS = 10


class _SteppedByHand(IterBasedTrainLoop):
    def run(self) -> None:
        self.runner.call_hook("before_train")
        self.runner.call_hook("before_train_epoch")
        # The first step of a run also fits novelty.
        self._iter = 1


def step_config(subjects: Subjects, bayesian: bool, side: int, amp: bool = False) -> Config:
    """The Cityscapes recipe. Stock mmseg has the same optimiser, clipping and precision, and none of our hooks."""
    cfg = subjects.config(19, bayesian)
    cfg.model.backbone.init_cfg, cfg.model.data_preprocessor.size = None, (side, side)
    cfg.optim_wrapper.type = "AmpOptimWrapper" if amp else "OptimWrapper"
    cfg.default_hooks.checkpoint, cfg.default_hooks.vbll.check_data = None, False
    del cfg.default_hooks["uncertainty"]
    if not bayesian:
        del cfg.default_hooks["vbll"]
    return cfg


@contextmanager
def ready_runner(cfg: Config, device: str) -> Iterator[Runner]:
    """Yield a Runner whose hooks have set it up to train. Its `train_loop.run_iter(batch)` takes a step."""
    with tempfile.TemporaryDirectory() as folder, restore_process_state():
        write_scenes(Path(folder), "train", np.random.default_rng(0), 1)
        cfg.train_dataloader = demo_config(Path(folder), 1).train_dataloader
        cfg.update(work_dir=folder, experiment_name=Path(folder).name, log_level="ERROR")
        cfg.update(val_cfg=None, val_dataloader=None, val_evaluator=None)
        cfg.visualizer.name = folder
        runner = Runner.from_cfg(cfg)
        runner.model.to(device)
        runner._train_loop = _SteppedByHand(runner, cfg.train_dataloader, cfg.train_cfg.max_iters)
        runner.train()
        yield runner


@contextmanager
def training_step(
    subjects: Subjects, bayesian: bool, count: int, side: int, amp: bool = False
) -> Iterator[Callable[[], None]]:
    """Yield a whole step of the Runner, with its hooks, on a batch that is already decoded."""
    weights, batch = subjects.model(19, bayesian).state_dict(), subjects.batch(count, side, side, 19)
    with ready_runner(step_config(subjects, bayesian, side, amp), subjects.device) as runner:
        runner.model.train().load_state_dict(weights)
        del weights
        yield lambda: runner.train_loop.run_iter(batch)


def _step_peaks(subjects: Subjects, bayesian: bool) -> list[float]:
    peaks = []
    for count, side in BATCHES:
        with training_step(subjects, bayesian, count, side) as step:
            # The second has the optimiser's state too.
            for _ in range(2):
                step()
        peaks.append(gibibytes(subjects.device != "cpu"))
    return peaks


def step_time(subjects: Subjects, rounds: int, count: int, side: int, amp: bool = False) -> Row:
    steps = range(1 if subjects.device == "cpu" else _GPU_STEPS)
    # Ours comes last, since its head looks for VBLLHook in the newest Runner.
    with (
        training_step(subjects, False, count, side, amp) as stock,
        training_step(subjects, True, count, side, amp) as ours,
    ):
        works = dict(ours=lambda: [ours() for _ in steps], stock=lambda: [stock() for _ in steps])
        times = in_turns(works, rounds)
    work = f"Training step, {count}×{side}×{side}{', `--amp`' * amp}"
    return work, times["ours"] / len(steps), _PEER, times["stock"] / len(steps), "s"


def step_rows(subjects: Subjects, rounds: int) -> Iterator[Row]:
    return (step_time(subjects, rounds, count, side) for count, side in BATCHES)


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
    import vbll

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
    for (count, side), ours, stock in zip(BATCHES, *peaks, strict=True):
        yield f"Training step, {count}×{side}×{side}", ours, _PEER, stock, "GiB"
    extra = in_new_process(_dense_extra, subjects.device)
    yield "What the loss adds with a dense covariance, 128×128×256 features", extra, "", None, "GiB"
