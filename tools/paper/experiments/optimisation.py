"""The loop of Bayesian optimisation, for many runs in step. It saves after each step, and resumes from there."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from joblib import Parallel, delayed
from torch import Tensor
from tqdm import trange

from experiments.objectives import Problem
from experiments.surrogates import Bound, Data, Method

STARTING_POINTS, OUTLIER_PROBABILITIES = 10, (0.0, 0.2)
_CANDIDATES, _KEPT = 256, 8
_STEP_SIZES = np.geomspace(0.5, 0.01, 12)


@dataclass(frozen=True)
class Run:
    """Its random points and its outliers depend on the seed alone, so every method meets the same ones."""

    problem: Problem
    outlier_probability: float
    seed: int

    def random_points(self, count: int) -> Tensor:
        points = np.random.default_rng([self.seed, 0]).random((count, self.problem.dimensions))
        return self.snap(torch.from_numpy(points))

    def outliers(self, count: int) -> np.ndarray:
        sizes = np.random.default_rng([self.seed, 1]).laplace(0, self.problem.outlier_std / math.sqrt(2), count)
        return sizes * (np.random.default_rng([self.seed, 2]).random(count) < self.outlier_probability)

    def snap(self, points: Tensor) -> Tensor:
        """Into the unit cube, and to the middle of a category."""
        points, choices = points.clamp(0, 1), self.problem.choices
        return ((points * choices).floor().clamp(max=choices - 1) + 0.5) / choices if choices else points


@torch.no_grad()
def maximise(bound: Bound, run: Run, seen: Tensor) -> Tensor:
    """The new point with the largest bound, by a search that mutates the best so far in ever smaller steps.

    Unlike gradient ascent it serves categories too, and for a network it is several times as fast.
    """
    size = run.problem.dimensions
    points = torch.cat([seen, run.snap(torch.rand(4 * _CANDIDATES, size, dtype=seen.dtype))])
    values = bound(points)
    for step_size in _STEP_SIZES:
        parents = points[values.topk(_KEPT).indices].repeat(_CANDIDATES // _KEPT, 1)
        moved = torch.rand(parents.shape) < max(0.2, 2 / size)
        new = run.snap(parents + moved * torch.randn(parents.shape) * (0.4 if run.problem.choices else step_size))
        points, values = torch.cat([points, new]), torch.cat([values, bound(new)])
    # The objectives are deterministic, so a repeat would waste a step.
    repeats = torch.cdist(points, seen, p=math.inf).amin(1) == 0
    return points[values.masked_fill(repeats, -math.inf).argmax()]


def observations(runs: Sequence[Run], points: list, values: list) -> list[Data]:
    """What each run has seen, from the saved steps: with its outliers, and negated, since the methods maximise."""
    seen = [torch.tensor(own, dtype=torch.float64) for own in zip(*points, strict=True)]
    observed = np.transpose(values) + [run.outliers(len(values)) for run in runs]
    return list(zip(seen, -torch.from_numpy(observed)[..., None], strict=True))


def optimise(method: Method | None, runs: Sequence[Run], steps: int, path: Path, workers: int = 1) -> np.ndarray:
    """Each run's regret at the start and after each step: its least noise-free value, less the optimum.

    Without a method, the points are random.
    """
    names = [[run.problem.name, run.outlier_probability, run.seed] for run in runs]
    saved: dict[str, list] = dict(runs=names, points=[], values=[])
    if path.exists():
        saved = json.loads(path.read_text("utf-8"))
    if saved["runs"] != names:
        raise ValueError(f"{path} holds other runs. Delete it, or give another --work-dir.")
    points, values, total = saved["points"], saved["values"], STARTING_POINTS + steps
    path.parent.mkdir(parents=True, exist_ok=True)
    for count in trange(min(len(values), total), total, desc=path.stem, mininterval=10):
        torch.manual_seed(count)
        if method is None or count < STARTING_POINTS:
            chosen = [run.random_points(count + 1)[-1] for run in runs]
        else:
            data = observations(runs, points, values)
            bounds = method(data)
            chosen = [maximise(bound, run, seen) for bound, run, (seen, _) in zip(bounds, runs, data, strict=True)]
        points.append([point.tolist() for point in chosen])
        jobs = (delayed(run.problem.objective)(point.numpy()) for run, point in zip(runs, chosen, strict=True))
        values.append(Parallel(workers)(jobs))
        path.with_suffix(".part").write_text(json.dumps(saved), "utf-8")
        path.with_suffix(".part").replace(path)
    regrets = np.minimum.accumulate(values[:total]) - [run.problem.optimum for run in runs]
    return regrets[STARTING_POINTS - 1 :].T
