"""Table 2: five last layers on a PaiNN that predicts QM9's energy U₀. A stopped run resumes."""

import argparse
import functools
from pathlib import Path
from typing import Any

import torch
from experiments.molecules import SummedPaiNN, beyond_elements, read_qm9
from experiments.networks import NAMES, BayesianRegressor, PlainRegressor
from experiments.regression import regression_scores
from experiments.tables import cached, report, summary
from experiments.training import train
from torch import Tensor

MODELS = {"plain": "Plain", "variance": "Variance network", **NAMES}
# Appendix E.1.3, but for t-VBLL's `dof` of 1, at which Σ has no mean.
PRIORS: dict[str, dict[str, Any]] = {
    "vbll": dict(prior_scale=1.0, wishart_scale=100.0),
    "t-vbll": dict(prior_scale=2.0, wishart_scale=0.5, dof=2.0),
    "het-vbll": dict(prior_scale=1.0, noise_prior_scale=0.1, faithful=True),
}
#: The targets' unit in eV, which the priors refer to: the standard deviation of the atomisation energy per atom.
UNIT = 0.19
#: PaiNN's own split has 110,000 and 10,000 of 130,831 molecules for training and validation.
SPLIT = (110_000 / 130_831, 120_000 / 130_831)


def run_model(
    model: str, seed: int, qm9: tuple[Tensor, Tensor, Tensor], checkpoint: Path, options: argparse.Namespace
) -> dict[str, float]:
    torch.manual_seed(seed)
    order = torch.randperm(len(qm9[0]))[: options.molecules]
    seen, val, test = order.tensor_split([round(share * len(order)) for share in SPLIT])
    targets = beyond_elements(qm9[0], qm9[2], seen) / UNIT
    numbers, positions, targets, seen = (each.to(options.device) for each in (*qm9[:2], targets, seen))
    hidden = SummedPaiNN(options.width)
    network: Any = (
        BayesianRegressor(hidden, options.width, len(seen), model, covariance="dense", **PRIORS[model])
        if model in NAMES
        else PlainRegressor(hidden, options.width, predicts_variance=model == "variance")
    ).to(options.device)
    if options.compile:
        hidden.painn.compile()

    def batch(rows: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        return (numbers[rows], positions[rows]), targets[rows]

    settings = dict(epochs=options.epochs, batch_size=options.batch_size, checkpoint=checkpoint)
    train(network, lambda rows: batch(seen[rows]), len(seen), weight_decay=3e-3, **settings)
    network.hidden = torch.nn.Identity()
    network.cpu()

    def predicted(rows: Tensor) -> tuple[Any, Tensor]:
        features = torch.cat([hidden(batch(part)[0]) for part in rows.split(options.batch_size)])
        return network.predictive(features.cpu()), targets[rows].cpu()

    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        return regression_scores(predicted(val), predicted(test), UNIT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work-dir", type=Path, default=Path("work_dirs/paper"))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seeds", type=int, default=1, help="the paper has 3")
    parser.add_argument("--molecules", type=int, help="how many to split; by default, all")
    parser.add_argument("--width", type=int, default=64, help="the paper has 128")
    parser.add_argument("--epochs", type=int, default=20, help="the paper has 650, and 1,000 for Het-VBLL")
    parser.add_argument("--batch-size", type=int, default=256, help="the paper has 100")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="needs no compiler; slower")
    options = parser.parse_args()
    qm9 = read_qm9(options.work_dir / "qm9.npz")

    settings = [options.molecules or "all", options.width, options.epochs, options.batch_size]
    folder = options.work_dir / "_".join(map(str, ["qm9", *settings]))
    rows = [["Model", "MAE", "RMSE", "NLL", "Coverage", "NLL, scaled", "Coverage, scaled", "Spearman"]]
    columns = dict(mae=(1000, 1), rmse=(1000, 1), nll=(1, 2), coverage=(100, 1))
    columns |= dict(scaled_nll=(1, 2), scaled_coverage=(100, 1), spearman=(1, 2))
    for model in options.models:
        seeds = [
            cached(
                folder / f"{model}_{seed}.json",
                functools.partial(run_model, model, seed, qm9, folder / f"{model}_{seed}.pth", options),
            )
            for seed in range(options.seeds)
        ]
        cells = (
            summary([factor * seed[name] for seed in seeds], digits) if name in seeds[0] else ""
            for name, (factor, digits) in columns.items()
        )
        rows.append([MODELS[model], *cells])
    report(rows, options.work_dir / "qm9.md")


if __name__ == "__main__":
    main()
