"""The functions that Bayesian optimisation minimises. Each takes a point of the unit cube."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.stats import beta

Objective = Callable[[np.ndarray], float]

PEST_STAGES, _FIELDS, _PEST_LIMIT = 25, 100, 0.1
#: For each pesticide: its price, its discount if used at every stage, and the pests' first and added tolerance.
_PESTICIDES = (
    (1.0, 0.2, 2 / 7, 1 / 7),
    (0.8, 0.3, 3 / 7, 2.5 / 7),
    (0.7, 0.3, 3 / 7, 2 / 7),
    (0.5, 0, 5 / 7, 0.5 / 7),
)
TERRAINS = 10


@dataclass(frozen=True)
class Problem:
    """`choices` is the number of categories that share each axis, or 0 if the axes are continuous."""

    name: str
    objective: Objective
    dimensions: int
    optimum: float
    outlier_std: float
    choices: int = 0


def ackley(point: np.ndarray) -> float:
    # Off centre, so that a model gains nothing by favouring the middle of the box.
    x = 15 * point - 5
    return float(20 + np.e - 20 * np.exp(-0.2 * np.sqrt(np.mean(x**2))) - np.exp(np.cos(2 * np.pi * x).mean()))


def pest_control(point: np.ndarray) -> float:
    """Oh et al. (2019): the pesticides' price, plus the share of fields over the limit before each stage.

    Each stage takes no pesticide or one of four. Every plan meets the same random numbers.
    """
    plan = np.minimum(5 * point, 4).astype(int)
    first, *draws = np.random.default_rng(0).random((PEST_STAGES + 1, _FIELDS))
    pests, cost = beta.ppf(first, 1, 30), 0.0
    for stage, (choice, draw) in enumerate(zip(plan, draws, strict=True)):
        cost += np.mean(pests > _PEST_LIMIT)
        if choice:
            price, discount, tolerance, growth = _PESTICIDES[choice - 1]
            cost += price * (1 - discount * np.mean(plan == choice))
            pests *= 1 - beta.ppf(draw, 1, tolerance + growth * np.sum(plan[:stage] == choice) / PEST_STAGES)
        else:
            pests += (1 - pests) * beta.ppf(draw, 1, 17 / 3)
    return float(cost)


def lander_action(gains: list[float], state: list[float]) -> int:
    """gymnasium's own controller, with its 12 constants free (Eriksson et al., 2019)."""
    x, y, x_speed, y_speed, angle, spin, *legs = state
    if any(legs):
        turn, lift = gains[8], -gains[9] * y_speed
    else:
        lean = min(max(gains[0] * x + gains[1] * x_speed, -gains[2]), gains[2])
        turn = gains[4] * (lean - angle) - gains[5] * spin
        lift = gains[6] * (gains[3] * abs(x) - y) - gains[7] * y_speed
    if lift > max(abs(turn), gains[10]):
        return 2
    return 0 if abs(turn) <= gains[11] else 1 if turn > 0 else 3


def lunar_lander(point: np.ndarray) -> float:
    """Minus the mean reward over fixed terrains, with each gain between 0 and 2."""
    import gymnasium

    gains, total = (2 * point).tolist(), 0.0
    for terrain in range(TERRAINS):
        # A used world keeps traces of its last flight.
        lander = gymnasium.make("LunarLander-v3", disable_env_checker=True)
        (state, _), ended, out_of_time = lander.reset(seed=terrain), False, False
        while not (ended or out_of_time):
            state, reward, ended, out_of_time, _ = lander.step(lander_action(gains, state.tolist()))
            total += float(reward)
    return -total / TERRAINS


#: The optima and the outliers are those of appendix E.4.
PROBLEMS = {
    "ackley": Problem("Ackley", ackley, 5, 0, 1),
    "pest": Problem("Pest Control", pest_control, PEST_STAGES, 12, 0.5, choices=5),
    "lander": Problem("Lunar Lander", lunar_lander, 12, -300, 5),
}
