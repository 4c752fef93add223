"""Choose the crop size and the number of training steps from the images' sizes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mmseg_vbll.models.tiling.windows import LEAST_SIDE


@dataclass(frozen=True)
class _Budget:
    max_crop: int
    batch_size: int
    epochs: int
    min_steps: int
    max_steps: int


# A CPU's run should end within about an hour.
_BUDGETS = dict(cpu=_Budget(256, 4, 8, 400, 2000), gpu=_Budget(512, 8, 100, 2000, 160_000))


@dataclass(frozen=True)
class Schedule:
    """`crop` is height and width."""

    crop: tuple[int, int]
    batch_size: int
    steps: int


def choose_schedule(
    sizes: Sequence[Sequence[float]], hardware: str, crop: int | None, steps: int | None
) -> Schedule:
    """`sizes` are the training images' heights and widths after scaling. `crop` and `steps` override."""
    budget = _BUDGETS[hardware]
    typical = np.median(sizes, axis=0) // LEAST_SIDE * LEAST_SIDE
    height, width = (crop, crop) if crop else typical.clip(LEAST_SIDE, budget.max_crop).astype(int).tolist()
    crops = np.maximum(np.prod(sizes, axis=1) / (height * width), 1).sum()
    enough = np.clip(round(budget.epochs * crops / budget.batch_size, -2), budget.min_steps, budget.max_steps)
    return Schedule((height, width), budget.batch_size, steps or int(enough))
