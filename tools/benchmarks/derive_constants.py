"""Fit the constants of the default estimator's approximations, and print them beside the ones in use."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import least_squares
from torch import Tensor

from mmseg_vbll.functional.portable import NDTRI_COEFFICIENTS, polynomial_ndtri
from mmseg_vbll.functional.quadrature import (
    REST_CONSTANTS,
    SIGMOID_CONSTANTS,
    SmoothedSigmoid,
    log_sum_exp_variance,
)


@dataclass(frozen=True)
class Approximation:
    """A function of some constants that should equal `exact` on a grid. The fit compares both to this `power`."""

    name: str
    in_use: Sequence[float]
    function: Callable[[Sequence[float]], Tensor]
    exact: Tensor | float
    power: float = 1
    lower_bound: float = 0

    def residuals(self, constants: Sequence[float]) -> np.ndarray:
        return (self.function(list(constants)) ** self.power - self.exact**self.power).flatten().numpy()

    def fit(self) -> list[float]:
        """Least squares, from a start that does not depend on the constants in use."""
        start = np.full(len(self.in_use), 0.3)
        return least_squares(self.residuals, start, bounds=(self.lower_bound, np.inf), gtol=1e-14).x.tolist()

    def largest_error(self, constants: Sequence[float]) -> float:
        return float((self.function(constants) - self.exact).abs().max())


def _grid(low: float, high: float, count: int) -> Tensor:
    return torch.linspace(low, high, count, dtype=torch.float64)


def _variances(count: int) -> Tensor:
    return _grid(np.log(0.1), np.log(40), count).exp()[:, None]


def smoothed_sigmoid() -> Approximation:
    """Against quadrature, for variances from 0.1 to 40.

    The power gives weight to small probabilities. The grid and weights behind the constants in use were not kept;
    of the powers 1, ¾, ½ and ¼, this one comes closest to them.
    """
    variance, score = _variances(20), _grid(-9, 9, 361)
    margin = _grid(-3, 0, 40) * (variance + 3).sqrt()
    exact = (margin[..., None] + variance[..., None].sqrt() * score).sigmoid() @ (-score.square() / 2).softmax(0)

    def function(constants: Sequence[float]) -> Tensor:
        return SmoothedSigmoid(variance, constants)(margin)[0]

    return Approximation("E sigmoid(d + ε), absolute error", SIGMOID_CONSTANTS, function, exact, power=0.25)


def rest_variance() -> Approximation:
    """Against quasi-Monte Carlo, for 2 to 18 equal logits with variances from 0.1 to 40."""
    variance, counts = _variances(12), torch.tensor([2, 4, 10, 18])
    uniform = torch.quasirandom.SobolEngine(18, scramble=True, seed=0).draw(2**12, dtype=torch.float64)
    exact = (variance[..., None].sqrt() * torch.special.ndtri(uniform)).logcumsumexp(2).var(1)[:, counts - 1]

    def ratio(constants: Sequence[float]) -> Tensor:
        return log_sum_exp_variance(variance, 1 / counts.double(), constants) / exact

    return Approximation("Variance of a log-sum-exp (hand-chosen), relative error", REST_CONSTANTS, ratio, 1.0)


def normal_quantile() -> Approximation:
    """Against torch's own, for probabilities from 1e-30 to ½, evenly spaced in the polynomial's variable."""
    probability = (-(1 / _grid(0.0727, 0.3147, 400) - 2).square() / 2).exp()
    function, exact = functools.partial(polynomial_ndtri, probability), torch.special.ndtri(probability)
    return Approximation("Φ⁻¹ for ONNX, absolute error", NDTRI_COEFFICIENTS, function, exact, lower_bound=-np.inf)


def main() -> None:
    for approximation in (smoothed_sigmoid(), rest_variance(), normal_quantile()):
        print(approximation.name)
        for source, constants in (("in use", approximation.in_use), ("fitted", approximation.fit())):
            values = ", ".join(f"{value:.6g}" for value in constants)
            print(f"  {source}: {values}; largest error {approximation.largest_error(constants):.2g}")


if __name__ == "__main__":
    main()
