"""Compares settings of `VBLLSurrogate` on six of BoTorch's test functions, none of which the paper uses."""

import argparse
import functools
import itertools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from botorch import test_functions
from experiments.full_batch import FullBatchTrainer
from experiments.networks import NAMES
from experiments.objectives import Problem
from experiments.optimisation import OUTLIER_PROBABILITIES, STARTING_POINTS, Run, optimise
from experiments.surrogates import Method, Surrogates, gaussian_processes
from experiments.tables import report

FUNCTIONS = dict(Branin={}, StyblinskiTang=dict(dim=4), Michalewicz=dict(dim=5), Hartmann=dict(dim=6))
FUNCTIONS |= dict(Rosenbrock=dict(dim=8), Levy=dict(dim=10))
SETTINGS: dict[str, tuple[str, dict[str, Any]]] = {
    "defaults": ("defaults", {}),
    "small": ("torch's starting weights", dict(shrink=3)),
    "kept": ("torch's starting weights, and one model kept", dict(shrink=3, keep=True)),
}
# Below this share of the first regret, a run counts as solved. Otherwise Branin alone would decide.
SOLVED = 0.01
# The seeds before it served a wider search over the priors.
FIRST_SEED = 4


def problem(name: str) -> Problem:
    """An outlier's standard deviation is half of the function's, as the paper's are on two of its three."""
    function = getattr(test_functions, name)(**FUNCTIONS[name])
    low, high = function.bounds

    def values(points: np.ndarray) -> torch.Tensor:
        return function(low + (high - low) * torch.from_numpy(points))

    spread = float(values(np.random.default_rng(0).random((1000, function.dim))).std())
    return Problem(
        name, lambda point: float(values(point[None])), function.dim, function.optimal_value, spread / 2
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work-dir", type=Path, default=Path("work_dirs/paper"))
    parser.add_argument("--variants", nargs="+", choices=NAMES, default=["t-vbll", "het-vbll"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="needs no compiler; slower")
    options = parser.parse_args()

    seeds = range(FIRST_SEED, FIRST_SEED + options.seeds)
    runs = [
        Run(each, *rest)
        for each in map(problem, FUNCTIONS)
        for rest in itertools.product(OUTLIER_PROBABILITIES, seeds)
    ]
    methods: dict[tuple[str, str], Method | None] = {}
    for variant in options.variants:
        trainer = FullBatchTrainer(STARTING_POINTS + options.steps, None, options.device, options.compile)
        for key, (name, settings) in SETTINGS.items():
            methods[f"{variant}_{key}", f"{NAMES[variant]}, {name}"] = Surrogates(
                trainer, variant=variant, **settings
            )
    methods["d-gp", "BoTorch's default GP"] = functools.partial(gaussian_processes, boxed=False)
    methods["random", "Random search"] = None

    rows = [["Model", *FUNCTIONS, "No outliers", "Outliers", "All"]]
    for (key, name), method in methods.items():
        regrets = optimise(
            method, runs, options.steps, options.work_dir / f"defaults_{options.seeds}" / f"{key}.json"
        )
        logs = np.log(np.maximum(regrets[:, -1] / regrets[:, 0], SOLVED)).reshape(len(FUNCTIONS), 2, -1)
        means = [*logs.mean((1, 2)), *logs.mean((0, 2)), logs.mean()]
        rows.append([name, *(f"{np.exp(mean):.2f}" for mean in means)])
    report(rows, options.work_dir / "surrogate_defaults.md")


if __name__ == "__main__":
    main()
