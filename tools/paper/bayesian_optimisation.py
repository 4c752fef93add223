"""Section 5.4: Bayesian optimisation with and without outliers. A stopped run resumes."""

import argparse
import functools
import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from experiments.full_batch import FullBatchTrainer
from experiments.networks import NAMES
from experiments.objectives import PROBLEMS
from experiments.optimisation import OUTLIER_PROBABILITIES, STARTING_POINTS, Run, optimise
from experiments.surrogates import CONTROLS, PATIENCE, Method, Surrogates, gaussian_processes, paper_networks
from experiments.tables import report, summary
from matplotlib.figure import Figure

METHODS = {
    "random": "Random search",
    "gp": "GP",
    "d-gp": "D-GP",
    **NAMES,
    **{f"control-{variant}": f"{NAMES[variant]}, `vbll` package" for variant in CONTROLS},
    **{f"surrogate-{variant}": f"`VBLLSurrogate`, {NAMES[variant]}" for variant in ("t-vbll", "het-vbll")},
}


def build_method(name: str, options: argparse.Namespace) -> Method | None:
    if name == "random":
        return None
    if name in ("gp", "d-gp"):
        return functools.partial(gaussian_processes, boxed=name == "gp")
    is_surrogate, points = name.startswith("surrogate-"), STARTING_POINTS + options.steps
    trainer = FullBatchTrainer(points, None if is_surrogate else PATIENCE, options.device, options.compile)
    if is_surrogate:
        return Surrogates(trainer, variant=name.removeprefix("surrogate-"))
    variant, control = name.removeprefix("control-"), name.startswith("control-")
    return lambda data: [each.bound for each in paper_networks(data, variant, control, trainer, options.epochs)]


def draw(regrets: dict[str, np.ndarray], problems: Sequence[str], path: Path) -> None:
    figure = Figure((2 + 3.3 * len(problems), 5.6), layout="constrained")
    grid = figure.subplots(2, len(problems), sharex=True, sharey="col", squeeze=False)
    for (row, column), axes in np.ndenumerate(grid):
        for method, runs in regrets.items():
            curves = runs[column, row]
            mean, error = curves.mean(0), curves.std(0) / math.sqrt(max(len(curves) - 1, 1))
            (line,) = axes.plot(mean, label=METHODS[method].replace("`", ""))
            axes.fill_between(
                range(len(mean)), mean - error, mean + error, color=line.get_color(), alpha=0.1, lw=0
            )
        axes.set_title(PROBLEMS[problems[column]].name + (", with outliers" if row else ""))
    for axes in grid[0]:
        axes.set_ylim(bottom=0)
    figure.supxlabel("Step")
    figure.supylabel("Regret")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=85)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work-dir", type=Path, default=Path("work_dirs/paper"))
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--epochs", type=int, default=10_000, help="the most for one of the paper's fits")
    parser.add_argument("--workers", type=int, default=1, help="processes that evaluate the objectives")
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="needs no compiler; slower")
    options = parser.parse_args(arguments)
    # The `vbll` package's checks of its arguments cannot run on a batch of networks.
    torch.distributions.Distribution.set_default_validate_args(False)

    cells = list(itertools.product(options.problems, OUTLIER_PROBABILITIES))
    runs = [Run(PROBLEMS[name], chance, seed) for name, chance in cells for seed in range(options.seeds)]
    folder = options.work_dir / "_".join(map(str, [*options.problems, options.seeds, options.epochs]))
    regrets = {
        name: optimise(build_method(name, options), runs, options.steps, folder / f"{name}.json", options.workers)
        for name in options.methods
    }
    shape = len(options.problems), len(OUTLIER_PROBABILITIES), options.seeds, -1
    path = options.work_dir / "bayesian_optimisation.md"
    draw({name: each.reshape(shape) for name, each in regrets.items()}, options.problems, path.with_suffix(".png"))
    rows = [["Surrogate", *(PROBLEMS[name].name + (", outliers" if chance else "") for name, chance in cells)]]
    for name, each in regrets.items():
        rows.append([METHODS[name], *(summary(cell) for cell in each[:, -1].reshape(len(cells), -1))])
    report(rows, path)


if __name__ == "__main__":
    main()
