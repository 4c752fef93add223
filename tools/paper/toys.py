"""Figures 1 and 2: the motorcycle data, a sigmoid and two moons, as pictures and held-out NLL."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from experiments.networks import (
    NAMES,
    BayesianClassifier,
    BayesianRegressor,
    NoisyLogitClassifier,
    PlainClassifier,
    PlainRegressor,
    perceptron,
)
from experiments.side_by_side import train_side_by_side
from experiments.tables import Split, read_table, report, summary
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.datasets import make_moons
from torch import Tensor, nn

MODELS = {"plain": "Plain", "variance": "Variance network", **NAMES}
# Appendix E.2.1.
CLASSIFIER_PRIORS = {
    "vbll": dict(wishart_scale=1.0),
    "t-vbll": dict(wishart_scale=1.0),
    "het-vbll": dict(noise_prior_scale=0.1),
}
HELD_OUT_POINTS = 5000

Pair = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Problem:
    """Each seed's data, the log of its target's unit, and how to build, train and draw a model."""

    train: list[Pair]
    held_out: list[Pair]
    log_units: list[float]
    build: Callable[[str, Tensor], Any]
    training: Callable[[str], dict[str, Any]]
    draw: Callable[[Axes, Any], None]


def motorcycle(table: Tensor, seeds: range) -> Problem:
    """Appendix E.1.1. Nothing is chosen on validation, so that part is held out too."""
    splits = [Split.at_random(table, seed) for seed in seeds]

    def build(model: str, inputs: Tensor) -> nn.Module:
        hidden = perceptron([1, 64, 64, 64], nn.ELU)
        if model in NAMES:
            return BayesianRegressor(hidden, 64, len(inputs), model)
        return PlainRegressor(hidden, 64, model == "variance")

    def training(model: str) -> dict[str, Any]:
        if model in ("variance", "het-vbll"):
            return dict(epochs=2000, learning_rate=3e-4, weight_decay=1e-5)
        return dict(epochs=2000, learning_rate=3e-3, weight_decay=0.0)

    def draw(axes: Axes, network: Any) -> None:
        centre, spread, times = splits[0].centre, splits[0].spread, torch.linspace(0, 62, 300)
        predictive = network.predictive((times[:, None] - centre[0]) / spread[0])
        mean, std = centre[1] + spread[1] * predictive.mean[:, 0], spread[1] * predictive.stddev[:, 0]
        axes.fill_between(times, mean - 2 * std, mean + 2 * std, alpha=0.25)
        axes.plot(times, mean)
        axes.scatter(table[:, 0], table[:, 1], s=4, color="black")
        axes.set(xlim=(0, 62), ylim=(-180, 120))

    held_out = [(torch.cat([s.val[0], s.test[0]]), torch.cat([s.val[1], s.test[1]])) for s in splits]
    log_units = [float(split.spread[-1].log()) for split in splits]
    return Problem([split.train for split in splits], held_out, log_units, build, training, draw)


def sigmoid_chance(inputs: Tensor) -> Tensor:
    """The chance of label 1: a sigmoid, and then a tenth of the labels flipped."""
    return 0.1 + 0.8 * torch.sigmoid(3 * inputs[:, 0])


def sigmoid_points(count: int) -> Pair:
    inputs = 6 * torch.rand(count, 1) - 3
    return inputs, sigmoid_chance(inputs).bernoulli().long()


def draw_sigmoid(axes: Axes, network: Any, points: Pair) -> None:
    grid = torch.linspace(-3.5, 3.5, 300)[:, None]
    axes.plot(grid, sigmoid_chance(grid), color="grey", linestyle="dashed")
    axes.plot(grid, network.predictive(grid).probs[:, 1])
    axes.scatter(*points, s=4, color="black")


def moon_points(count: int) -> Pair:
    """A fifth of the labels are flipped where the first feature is between 0.5 and 1."""
    inputs, labels = map(torch.tensor, make_moons(count, noise=0.25, random_state=int(torch.randint(2**31, ()))))
    flipped = (inputs[:, 0] >= 0.5) & (inputs[:, 0] <= 1) & (torch.rand(count) < 0.2)
    return inputs.float(), labels ^ flipped


def draw_moons(axes: Axes, network: Any, points: Pair) -> None:
    across, up = torch.linspace(-1.8, 2.8, 100), torch.linspace(-1.4, 1.9, 100)
    chance = network.predictive(torch.cartesian_prod(across, up)).probs[:, 1].view(100, 100).T
    axes.contourf(across, up, chance.clamp(0, 1), torch.linspace(0, 1, 11), cmap="coolwarm", alpha=0.6)
    axes.scatter(points[0][:, 0], points[0][:, 1], c=points[1], s=5, cmap="coolwarm")


def classification(
    generate: Callable[[int], Pair], count: int, draw: Callable[[Axes, Any, Pair], None], seeds: range
) -> Problem:
    """Appendix E.2.1. Held-out labels are as noisy as the training ones."""
    train, held_out = ([generate(size) for _ in seeds] for size in (count, HELD_OUT_POINTS))

    def build(model: str, inputs: Tensor) -> nn.Module:
        hidden = perceptron([inputs.shape[1], 128, 128], nn.ELU)
        if model in NAMES:
            return BayesianClassifier(hidden, 128, 2, count, model, **CLASSIFIER_PRIORS[model])
        return PlainClassifier(hidden, 128, 2) if model == "plain" else NoisyLogitClassifier(hidden, 128)

    return Problem(
        train,
        held_out,
        [0.0 for _ in seeds],
        build,
        lambda model: dict(epochs=1000, learning_rate=1e-3, weight_decay=1e-4),
        lambda axes, network: draw(axes, network, train[0]),
    )


def run(problem: Problem, model: str, axes: Axes, options: argparse.Namespace) -> list[float]:
    """Train a network for each seed, draw the first, and return each one's held-out NLL."""
    networks = [problem.build(model, inputs) for inputs, _ in problem.train]
    inputs, targets = (torch.stack(side) for side in zip(*problem.train, strict=True))
    settings = problem.training(model) | (dict(epochs=options.epochs) if options.epochs else {})
    list(train_side_by_side(networks, inputs, targets, batch_size=32, compiled=options.compile, **settings))
    with torch.no_grad():
        problem.draw(axes, networks[0])
        return [
            log_unit - float(network.predictive(points).log_prob(truth).mean())
            for network, (points, truth), log_unit in zip(
                networks, problem.held_out, problem.log_units, strict=True
            )
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds mcycle.csv")
    parser.add_argument("--work-dir", type=Path, default=Path("work_dirs/paper"))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--epochs", type=int, help="in place of the paper's")
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="needs no C++ compiler; slower")
    options = parser.parse_args()

    torch.manual_seed(0)
    seeds = range(options.seeds)
    problems = {
        "Motorcycle": motorcycle(read_table(options.data / "mcycle.csv"), seeds),
        "Sigmoid": classification(sigmoid_points, 100, draw_sigmoid, seeds),
        "Two moons": classification(moon_points, 200, draw_moons, seeds),
    }
    figure = Figure((12, 6.4), layout="constrained")
    grid = figure.subplots(len(problems), len(MODELS), sharey="row")
    rows = [["Data", *MODELS.values()]]
    for (title, problem), line in zip(problems.items(), grid, strict=True):
        line[0].set_ylabel(title)
        rows.append(
            [title, *(summary(run(problem, *pair, options), 3) for pair in zip(MODELS, line, strict=True))]
        )
        print(*rows[-1], flush=True)
    for axes, name in zip(grid[0], MODELS.values(), strict=True):
        axes.set_title(name)
    report(rows, options.work_dir / "toys.md")
    figure.savefig(options.work_dir / "toys.png", dpi=80)


if __name__ == "__main__":
    main()
