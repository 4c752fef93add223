"""Fits our layers and the `vbll` package's to the same searches' points, and scores them on held-out ones."""

import argparse
import functools
import json
from pathlib import Path

import numpy as np
import torch
from experiments.full_batch import FullBatchTrainer
from experiments.networks import NAMES
from experiments.objectives import PROBLEMS
from experiments.optimisation import Run, observations
from experiments.surrogates import CONTROLS, PATIENCE, Data, paper_networks
from experiments.tables import cached, report, summary

#: Every fourth point is held out.
PERIOD = 4


def held_out_scores(
    data: list[Data], variant: str, control: bool, options: argparse.Namespace
) -> list[list[float]]:
    """Each run's RMSE, mean standard deviation and 95% coverage, with the values scaled as in training."""
    torch.manual_seed(0)
    held = torch.arange(len(data[0][0])) % PERIOD == PERIOD - 1
    trainer = FullBatchTrainer(int((~held).sum()), PATIENCE, options.device, options.compile)
    seen = [(points[~held], values[~held]) for points, values in data]
    networks, scores = paper_networks(seen, variant, control, trainer, options.epochs), []
    for network, (points, values) in zip(networks, data, strict=True):
        with torch.no_grad():
            mean, variance = network.moments((2 * points[held] - 1).float())
        errors = (values[held] - values[~held].mean()) / values[~held].std(correction=0) - mean
        covered = errors.abs() < 1.96 * variance.sqrt()
        row = errors.square().mean().sqrt(), variance.sqrt().mean(), covered.float().mean()
        scores.append([float(score) for score in row])
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("searches", type=Path, help="a method's JSON file from bayesian_optimisation.py")
    parser.add_argument("--work-dir", type=Path, default=Path("work_dirs/paper"))
    parser.add_argument("--variants", nargs="+", choices=CONTROLS, default=list(CONTROLS))
    parser.add_argument("--epochs", type=int, default=10_000, help="the most for one fit")
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="needs no compiler; slower")
    options = parser.parse_args()
    # The `vbll` package's checks of its arguments cannot run on a batch of networks.
    torch.distributions.Distribution.set_default_validate_args(False)

    saved, problems = (
        json.loads(options.searches.read_text("utf-8")),
        {each.name: each for each in PROBLEMS.values()},
    )
    runs = [Run(problems[name], *rest) for name, *rest in saved["runs"]]
    data = observations(runs, saved["points"], saved["values"])
    folder = options.searches.with_name(f"{options.searches.stem}_{len(saved['values'])}_{options.epochs}")
    rows = [["Layer", "RMSE", "Standard deviation", "Coverage"]]
    for variant in options.variants:
        ours, theirs = (
            np.array(
                cached(
                    folder / f"{variant}_{name}.json",
                    functools.partial(held_out_scores, data, variant, name == "theirs", options),
                )
            )
            for name in ("ours", "theirs")
        )
        for name, scores in {"ours": ours, "`vbll` package": theirs, "difference": ours - theirs}.items():
            rows.append([f"{NAMES[variant]}, {name}", *map(summary, scores.T)])
    report(rows, options.work_dir / "vbll_control.md")


if __name__ == "__main__":
    main()
