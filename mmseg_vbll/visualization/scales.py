"""The colours in which each map is drawn."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize, PowerNorm


@dataclass(frozen=True)
class Scale:
    """`extend` names the ends that values may lie beyond, as matplotlib does."""

    title: str
    unit: str
    colours: str
    top: float
    square_root: bool = False
    extend: str = "neither"

    def draw(self, values: np.ndarray, tile: Axes, bar: Axes | None) -> None:
        """Show the values, and a horizontal colour bar."""
        norm = PowerNorm(0.5, 0, self.top) if self.square_root else Normalize(0, self.top)
        drawn = tile.imshow(values, norm=norm, cmap=self.colours)
        if bar is None:
            return
        colour_bar = bar.figure.colorbar(drawn, cax=bar, orientation="horizontal", extend=self.extend)
        if self.square_root:
            ticks = [self.top * share for share in (0, 0.1, 0.4, 1)]
            colour_bar.set_ticks(ticks, labels=[f"{tick:.2g}" for tick in ticks])
        colour_bar.set_label(self.unit, fontsize=8, labelpad=2)
        bar.tick_params(labelsize=8)


def map_scales(classes: int, limits: Mapping[str, float]) -> dict[str, Scale]:
    """By the maps' names, in the order in which they are shown. `limits` has the tops that vary with the run."""
    most, spread = math.log(max(classes, 2)), "the depth's unit"
    return dict(
        total=Scale("Total entropy", "nats", "magma", most),
        aleatoric=Scale("Aleatoric entropy", "nats", "magma", most),
        epistemic=Scale(
            "Epistemic entropy", "nats (square-root scale)", "viridis", limits.get("epistemic", 1), True, "max"
        ),
        confidence=Scale("Confidence", "probability of the predicted class", "magma_r", 1),
        novelty=Scale("Novelty", "standard deviations of training pixels", "cividis", 4, extend="both"),
        suspect=Scale("Suspect labels", "log odds against the mask", "inferno", 10, extend="max"),
        depth=Scale("Depth", spread, "turbo", limits.get("depth", 1), extend="max"),
        aleatoric_std=Scale("Aleatoric std", spread, "magma", limits.get("aleatoric_std", 1), extend="max"),
        epistemic_std=Scale("Epistemic std", spread, "viridis", limits.get("epistemic_std", 1), extend="max"),
    )
