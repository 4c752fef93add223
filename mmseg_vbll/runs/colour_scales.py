"""The colour scale of each map, and the limits that a run's values give it.

In `limits`, a map's top is under its name, and its bottom under `NAME.bottom`.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize, PowerNorm

from mmseg_vbll.maps import MAPS, MapSpec

_SUSPECT = MapSpec("suspect", "Suspect labels", "log odds against the mask", "inferno", 0, 10, in_panel=False)
_BOTTOM = ".bottom"


@dataclass(frozen=True)
class Scale:
    """A map's spec, with numbers for both ends of its colour scale."""

    spec: MapSpec
    bottom: float
    top: float

    def exceeded(self, values: np.ndarray) -> tuple[bool, bool]:
        """Whether some values lie below the scale, and whether some lie above it."""
        margin = (self.top - self.bottom) / 1000
        return bool((values < self.bottom - margin).any()), bool((values > self.top + margin).any())

    def draw(self, values: np.ndarray, tile: Axes, bar: Axes | None) -> None:
        """Show the values, and a horizontal colour bar with an arrow at each end that they exceed."""
        span = self.top - self.bottom
        norm = PowerNorm(0.5, self.bottom, self.top) if self.spec.square_root else Normalize(self.bottom, self.top)
        drawn = tile.imshow(values.clip(self.bottom, self.top), norm=norm, cmap=self.spec.colours)
        if bar is None:
            return
        below, above = self.exceeded(values)
        extend = "both" if below and above else "min" if below else "max" if above else "neither"
        colour_bar = bar.figure.colorbar(drawn, cax=bar, orientation="horizontal", extend=extend)
        if self.spec.square_root:
            ticks = [self.bottom + span * share for share in (0, 0.1, 0.4, 1)]
            colour_bar.set_ticks(ticks, labels=[f"{tick:.2g}" for tick in ticks])
        colour_bar.set_label(self.spec.unit, fontsize=8, labelpad=2)
        bar.tick_params(labelsize=8)


def image_limits(maps: Mapping[str, np.ndarray]) -> dict[str, float]:
    """One image's 99.9th or 0.1th percentile, for each end of a scale that its spec leaves open."""
    limits = {}
    for name, spec in MAPS.items():
        if name in maps and spec.top is None:
            limits[name] = float(np.quantile(maps[name], 0.999))
        if name in maps and spec.bottom is None:
            limits[name + _BOTTOM] = float(np.quantile(maps[name], 0.001))
    return limits


def run_limits(images: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Limits that cover nine in ten of the images' own, so that one outlier cannot dim the rest."""
    found = defaultdict(list)
    for own in images:
        for key, value in own.items():
            found[key].append(value)
    limits = {key: float(np.quantile(ends, 0.1 if key.endswith(_BOTTOM) else 0.9)) for key, ends in found.items()}
    # Two digits of the span, and not of the value: 100.2 to 100.4 must stay a range.
    scales = map_scales(2, limits)
    spans = {key: scale.top - scale.bottom for key in limits if (scale := scales[key.removesuffix(_BOTTOM)])}
    return {key: round(value, 1 - math.floor(math.log10(spans[key]))) for key, value in limits.items()}


def map_scales(classes: int, limits: Mapping[str, float]) -> dict[str, Scale]:
    """The scale of every known map by name, in display order."""
    scales = {}
    for spec in (*MAPS.values(), _SUSPECT):
        bottom = limits.get(spec.name + _BOTTOM, 0) if spec.bottom is None else spec.bottom
        top = spec.top(classes) if callable(spec.top) else spec.top
        top = limits.get(spec.name, 1) if top is None else top
        # A constant map still needs a range.
        scales[spec.name] = Scale(spec, bottom, max(top, bottom + max(1e-9, 1e-5 * abs(bottom))))
    return scales
