"""Section 5.4: Bayesian optimisation of Ackley's function. Finished runs are kept, so this can be resumed."""

import argparse
import functools
import itertools
import math
from pathlib import Path

import torch
from botorch.acquisition import UpperConfidenceBound
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.optim import optimize_acqf
from botorch.test_functions import Ackley
from experiments.networks import NAMES
from experiments.tables import cached, report, summary
from gpytorch.constraints import Interval
from gpytorch.kernels import MaternKernel, ScaleKernel
from gpytorch.mlls import ExactMarginalLogLikelihood
from matplotlib.figure import Figure
from torch import Tensor

from mmseg_vbll.surrogate import VBLLSurrogate

METHODS = {"random": "Random search", "gp": "GP", **NAMES}
OUTLIER_PROBABILITIES = (0.0, 0.2)
DIMENSIONS, STARTING_POINTS = 5, 10
# Off centre, so that a model gains nothing by favouring the middle of the box.
BOUNDS = torch.tensor([[-5.0], [10.0]], dtype=torch.float64).repeat(1, DIMENSIONS)
FIRST_STEPS, LATER_STEPS = 500, 100


def fitted_gp(points: Tensor, values: Tensor) -> SingleTaskGP:
    """The paper's standard GP: Matérn 5/2, with a lengthscale between 0.005 and 4 for each dimension."""
    kernel = ScaleKernel(MaternKernel(2.5, ard_num_dims=DIMENSIONS, lengthscale_constraint=Interval(0.005, 4)))
    model = SingleTaskGP(points, values, covar_module=kernel, input_transform=Normalize(DIMENSIONS, bounds=BOUNDS))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


def optimise(method: str, outlier_probability: float, seed: int, steps: int) -> list[float]:
    """After each step, the least noise-free value among the points tried. The optimum is 0."""
    torch.manual_seed(seed)
    # Drawn first, so that every method gets the same starting points and the same outliers.
    total = STARTING_POINTS + steps
    points = torch.lerp(BOUNDS[0], BOUNDS[1], torch.rand(total, DIMENSIONS, dtype=torch.float64))
    outliers = torch.distributions.Laplace(0, math.sqrt(0.5)).sample((total,))
    outliers *= torch.rand(total) < outlier_probability
    objective = Ackley(DIMENSIONS)
    network = VBLLSurrogate(BOUNDS, method) if method in NAMES else None
    for count in range(STARTING_POINTS, total) if method != "random" else ():
        seen = points[:count], -(objective(points[:count]) + outliers[:count])[:, None]
        if network is not None:
            network.fit(*seen, steps=FIRST_STEPS if count == STARTING_POINTS else LATER_STEPS)
        bound = UpperConfidenceBound(network or fitted_gp(*seen), beta=2.0)
        found, _ = optimize_acqf(
            bound,
            BOUNDS,
            q=1,
            num_restarts=4,
            raw_samples=512,
            options=dict(maxiter=30),
            retry_on_optimization_warning=False,
        )
        points[count] = found[0]
    return objective(points).cummin(0).values[STARTING_POINTS - 1 :].tolist()


def draw(curves: dict[tuple[str, float], Tensor], path: Path) -> None:
    figure = Figure((9, 3.2), layout="constrained")
    for axes, probability in zip(figure.subplots(1, 2, sharey=True), OUTLIER_PROBABILITIES, strict=True):
        for method, name in METHODS.items():
            runs = curves[method, probability]
            mean, error = runs.mean(0), runs.std(0) / math.sqrt(len(runs))
            axes.plot(mean, label=name)
            axes.fill_between(range(len(mean)), mean - error, mean + error, alpha=0.15)
        axes.set(title=f"Outlier probability {probability:g}", xlabel="Step", ylim=(0, None))
    figure.axes[0].set_ylabel("Regret")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work-dir", type=Path, default=Path("work_dirs/paper"))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=50)
    options = parser.parse_args()

    curves = {}
    for method, probability in itertools.product(METHODS, OUTLIER_PROBABILITIES):
        runs = [
            cached(
                options.work_dir / f"ackley_{options.steps}" / f"{method}_{probability}_{seed}.json",
                functools.partial(optimise, method, probability, seed, options.steps),
            )
            for seed in range(options.seeds)
        ]
        curves[method, probability] = torch.tensor(runs)
        print(METHODS[method], probability, summary([run[-1] for run in runs]), flush=True)
    draw(curves, options.work_dir / "ackley.png")
    rows = [
        [name, *(summary(curves[method, chance][:, -1].tolist()) for chance in OUTLIER_PROBABILITIES)]
        for method, name in METHODS.items()
    ]
    report([["Surrogate", "No outliers", "Outlier probability 0.2"], *rows], options.work_dir / "ackley.md")


if __name__ == "__main__":
    main()
