"""Colour scales, and pictures of labels and maps, for the panels and the page.

In `limits`, the top of a map's scale is under its name, and its bottom under `NAME.bottom`. matplotlib is imported
only for drawing, since `pick` and `decide` load this module too.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import cv2
import numpy as np

from mmseg_vbll.io.pixel_values import sample_of, usual_range
from mmseg_vbll.maps import MAPS, RAW_MAPS, MapSpec

if TYPE_CHECKING:
    from matplotlib.axes import Axes

ERROR_COLOUR = 255, 40, 60
#: The longer side of each of a panel's tiles, in pixels.
TILE_SIDE = 360
_SQUARES, _MAX_GAIN, _TINT = 40, 8, 0.25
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

    def draw(self, values: np.ndarray, tile: "Axes", bar: "Axes | None") -> None:
        """Show the values, and a horizontal colour bar with an arrow at each end that they exceed."""
        from matplotlib.colors import Normalize, PowerNorm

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
    """Limits that cover nine in ten of the `image_limits`, so that one outlier cannot dim the rest."""
    ends = defaultdict(list)
    for image in images:
        for key, value in image.items():
            ends[key].append(value)
    limits = {key: float(np.quantile(ends[key], 0.1 if key.endswith(_BOTTOM) else 0.9)) for key in ends}
    # Two digits of the span, and not of the value: 100.2 to 100.4 must stay a range.
    scales = map_scales(2, limits)
    spans = {key: scale.top - scale.bottom for key in limits if (scale := scales[key.removesuffix(_BOTTOM)])}
    return {key: round(value, 1 - math.floor(math.log10(spans[key]))) for key, value in limits.items()}


def map_scales(classes: int, limits: Mapping[str, float], raw_posterior: bool = False) -> dict[str, Scale]:
    """The scale of every known map by name, in display order."""
    scales = {}
    for spec in (*(MAPS | RAW_MAPS if raw_posterior else MAPS).values(), _SUSPECT):
        bottom = limits.get(spec.name + _BOTTOM, 0) if spec.bottom is None else spec.bottom
        top = spec.top(classes) if callable(spec.top) else spec.top
        top = limits.get(spec.name, 1) if top is None else top
        # A constant map still needs a range.
        scales[spec.name] = Scale(spec, bottom, max(top, bottom + max(1e-9, 1e-5 * abs(bottom))))
    return scales


@functools.cache
def colour_table(name: str) -> np.ndarray:
    """The 256×3 RGB bytes of a matplotlib colour map."""
    from matplotlib import colormaps

    return colormaps[name].resampled(256)(range(256), bytes=True)[:, :3].copy()


def heat_map(shares: np.ndarray, colours: str, picture: np.ndarray) -> np.ndarray:
    """Colour H×W values between 0 and 1. The H×W×3 `picture` shows where a value is NaN."""
    holes = np.isnan(shares)
    codes = (255.99 * np.where(holes, 0, shares).clip(0, 1)).astype(np.uint8)
    drawn = colour_table(colours).take(codes, axis=0)
    return np.where(holes[..., None], picture, drawn) if holes.any() else drawn


def is_tiny(size: Sequence[int]) -> bool:
    """Whether a panel enlarges an image of this height and width at least three times."""
    return 3 * max(size[:2]) <= TILE_SIDE


def for_display(picture: np.ndarray, valid: np.ndarray | None) -> np.ndarray:
    """Stretch an RGB picture that uses under half of its range, and draw a chequerboard where there is no data."""
    sample = sample_of(picture[::2, ::2], None if valid is None else valid[::2, ::2])
    low, high = usual_range(sample) if sample.size else (0, 0)
    if 0 < (span := high - low) < 128:
        gain = min(255 / span, _MAX_GAIN)
        # Where the gain is capped, a dark image stays dark and a pale one pale.
        start = low * (255 - gain * span) / (255 - span)
        picture = cv2.LUT(picture, (start + gain * (np.arange(256) - low)).clip(0, 255).astype(np.uint8))
    if valid is None:
        return picture
    side = max(max(valid.shape) // _SQUARES, 2)
    rows, columns = (np.arange(length) // side % 2 for length in valid.shape)
    return np.where(valid[..., None], picture, np.array([235, 200], np.uint8)[rows[:, None] ^ columns, None])


def with_outlines(picture: np.ndarray, labels: np.ndarray, palette: Sequence[Sequence[int]]) -> np.ndarray:
    """Tint each class's regions with its colour, and outline them in it. What is no class stays clear."""
    colours = np.asarray(palette, np.uint8).take(labels, axis=0, mode="clip")
    cross = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
    edges = cv2.morphologyEx(labels.astype(np.uint16), cv2.MORPH_GRADIENT, cross) > 0
    drawn = np.where(edges[..., None], colours, cv2.addWeighted(colours, _TINT, picture, 1 - _TINT, 0))
    return np.where(labels[..., None] < len(palette), drawn, picture)


def with_errors(picture: np.ndarray, labels: np.ndarray, truth: np.ndarray, classes: int) -> np.ndarray:
    """The picture in grey, and its wrong pixels in red. `truth` marks void with `classes`."""
    grey = cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY)[..., None]
    return np.where(((labels != truth) & (truth < classes))[..., None], np.array(ERROR_COLOUR, np.uint8), grey)


def panel_tiles(picture: np.ndarray, planes: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The picture, as `image`, and the H×W labels and maps that a panel shows, each shrunk to a tile."""

    def shrink(values: np.ndarray, interpolation: int) -> np.ndarray:
        if (scale := TILE_SIDE / max(values.shape[:2])) >= 1:
            return values
        height, width = (max(1, round(side * scale)) for side in values.shape[:2])
        return cv2.resize(values, (width, height), interpolation=interpolation)

    tiles = dict(image=shrink(picture, cv2.INTER_AREA))
    for name, values in planes.items():
        if name in MAPS and not MAPS[name].in_panel:
            continue
        is_map = values.dtype.kind == "f"
        tiles[name] = (
            shrink(values, cv2.INTER_AREA) if is_map else shrink(values.astype(np.uint16), cv2.INTER_NEAREST)
        )
    return tiles
