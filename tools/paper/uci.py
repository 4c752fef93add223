"""Tables 1 and 4: the three regressors on six UCI tables. Finished cells are kept, so a run can be resumed."""

import argparse
import functools
import math
from pathlib import Path

import torch
from experiments.networks import NAMES, BayesianRegressor, perceptron
from experiments.side_by_side import train_side_by_side
from experiments.tables import Split, cached, mean_and_error, read_table, report, summary
from torch import Tensor, nn

#: The paper's NLL and RMSE, each with its ±, for VBLL, t-VBLL and Het-VBLL.
QUOTED = {
    "boston": [(2.55, 0.06, 2.92, 0.12), (2.51, 0.10, 2.87, 0.28), (2.35, 0.14, 3.14, 0.53)],
    "concrete": [(3.22, 0.07, 5.09, 0.13), (2.95, 0.08, 4.70, 0.36), (3.05, 0.13, 5.20, 0.35)],
    "energy": [(1.37, 0.08, 0.87, 0.04), (1.19, 0.13, 0.85, 0.11), (1.17, 0.11, 1.53, 0.23)],
    "power": [(2.73, 0.01, 3.68, 0.03), (2.75, 0.02, 3.83, 0.07), (2.73, 0.03, 3.75, 0.09)],
    "wine_red": [(1.02, 0.03, 0.65, 0.01), (0.91, 0.05, 0.62, 0.03), (0.92, 0.07, 0.61, 0.03)],
    "yacht": [(1.29, 0.17, 0.86, 0.17), (0.99, 0.34, 0.87, 0.21), (0.74, 0.50, 1.94, 1.03)],
}
#: What each seed chooses from. VBLL's `wishart_scale` is no tensor, so it cannot differ side by side.
PRIORS: dict[str, list[dict[str, float]]] = {
    "vbll": [dict(prior_scale=scale) for scale in (0.01, 1, 100)],
    "t-vbll": [
        dict(prior_scale=scale, wishart_scale=wishart) for scale, wishart in [(1, 1), (1, 100), (100, 100)]
    ],
    "het-vbll": [
        dict(prior_scale=scale, noise_prior_scale=noise) for scale, noise in [(1, 1), (1, 100), (100, 100)]
    ],
}
WIDTH = 50
CHECK_EPOCHS = 10
# A cell stops once the seeds' mean validation NLL has gained less than this in so many checks.
LEAST_GAIN, PATIENCE = 0.002, 40


def scores(network: BayesianRegressor, part: tuple[Tensor, Tensor], unit: float) -> tuple[float, float]:
    """NLL and RMSE in the target's own units, in which its standard deviation is `unit`."""
    predictive, targets = network.predictive(part[0]), part[1]
    rmse = (predictive.mean - targets).square().mean().sqrt()
    return math.log(unit) - float(predictive.log_prob(targets).mean()), unit * float(rmse)


def run_cell(table: Tensor, variant: str, batch_size: int, options: argparse.Namespace) -> list[dict]:
    """For each seed, the test scores at the prior and the epoch with that seed's best validation NLL."""
    torch.manual_seed(0)
    splits = [Split.at_random(table, seed) for seed in range(options.seeds)]
    members = [(seed, priors) for seed in range(options.seeds) for priors in PRIORS[variant]]
    widths, size = [table.shape[1] - 1, WIDTH, WIDTH], len(splits[0].train[0])
    networks = [
        BayesianRegressor(perceptron(widths, nn.LeakyReLU), WIDTH, size, variant, **priors)
        for _, priors in members
    ]
    inputs, targets = (torch.stack([splits[seed].train[side] for seed, _ in members]) for side in (0, 1))
    best: list[dict] = [dict(val_nll=math.inf) for _ in splits]
    history = []
    for epoch in train_side_by_side(
        networks,
        inputs,
        targets,
        epochs=options.epochs,
        batch_size=batch_size,
        learning_rate=1e-3,
        weight_decay=1e-2,
        compiled=options.compile,
    ):
        if epoch % CHECK_EPOCHS and epoch < options.epochs:
            continue
        for network, (seed, priors) in zip(networks, members, strict=True):
            split, unit = splits[seed], float(splits[seed].spread[-1])
            val_nll, _ = scores(network, split.val, unit)
            if val_nll < best[seed]["val_nll"]:
                nll, rmse = scores(network, split.test, unit)
                best[seed] = dict(val_nll=val_nll, nll=nll, rmse=rmse, epoch=epoch, priors=priors)
        history.append(sum(choice["val_nll"] for choice in best) / len(best))
        if len(history) > PATIENCE and history[-PATIENCE - 1] - history[-1] < LEAST_GAIN:
            break
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds boston.csv and the rest")
    parser.add_argument("--work-dir", type=Path, default=Path("work_dirs/paper"))
    parser.add_argument("--tables", nargs="+", choices=QUOTED, default=list(QUOTED))
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--epochs", type=int, default=3000, help="the most that validation may choose")
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="needs no C++ compiler; slower")
    options = parser.parse_args()
    tables = {name: read_table(options.data / f"{name}.csv") for name in options.tables}

    rows = [["Table", "Model", "NLL", "NLL, quoted", "Gap", "RMSE", "RMSE, quoted", "Epochs"]]
    for name, table in tables.items():
        for variant, quoted in zip(NAMES, QUOTED[name], strict=True):
            path = options.work_dir / f"uci_{options.seeds}x{options.epochs}" / f"{name}_{variant}.json"
            seeds = cached(
                path, functools.partial(run_cell, table, variant, 256 if name == "power" else 32, options)
            )
            nll, rmse, epochs = ([seed[key] for seed in seeds] for key in ("nll", "rmse", "epoch"))
            mean, error = mean_and_error(nll)
            gap = f"{(mean - quoted[0]) / math.hypot(error, quoted[1]):+.1f}".replace("-", "−")
            quoted_nll, quoted_rmse = (f"{quoted[index]:.2f} ± {quoted[index + 1]:.2f}" for index in (0, 2))
            epoch = str(round(sum(epochs) / len(epochs)))
            rows.append([name, NAMES[variant], summary(nll), quoted_nll, gap, summary(rmse), quoted_rmse, epoch])
            print(*rows[-1][:3], flush=True)
    report(rows, options.work_dir / "uci.md")


if __name__ == "__main__":
    main()
