"""The scores of table 2."""

import math

import torch
from scipy import stats
from torch import Tensor
from torch.distributions import Distribution, StudentT

_LEVEL = 0.95


def _coverage(predictive: Distribution, targets: Tensor) -> float:
    """The share of the targets within the predictive's central 95%."""
    if isinstance(predictive, StudentT):  # torch has no CDF for it
        below = torch.from_numpy(stats.t.cdf(targets, predictive.df, predictive.loc, predictive.scale))
    else:
        below = predictive.cdf(targets)
    return float(((below - 0.5).abs() <= _LEVEL / 2).double().mean())


def regression_scores(
    val: tuple[Distribution, Tensor], test: tuple[Distribution, Tensor], unit: float
) -> dict[str, float]:
    """Scores of the predictive on `test`, with targets of which 1 is `unit`.

    The scaled ones widen it by the factor that gives the standardised errors on `val` a variance of 1.
    """
    (predictive, targets), scale = test, float(((val[1] - val[0].mean) / val[0].stddev).square().mean().sqrt())
    errors = targets - predictive.mean
    results = dict(mae=unit * float(errors.abs().mean()), rmse=unit * float(errors.square().mean().sqrt()))
    for prefix, factor in (("", 1.0), ("scaled_", scale)):
        # Narrowing the errors is the same as widening the predictive.
        narrowed = predictive.mean + errors / factor
        results[f"{prefix}nll"] = math.log(unit * factor) - float(predictive.log_prob(narrowed).mean())
        results[f"{prefix}coverage"] = _coverage(predictive, narrowed)
    if predictive.stddev.unique().numel() > 1:
        results["spearman"] = float(stats.spearmanr(predictive.stddev, errors.abs()).statistic)
    return results
