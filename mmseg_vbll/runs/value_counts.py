"""How each map's values are distributed over a run, so that the page can say what a threshold would reject.

A run's colour scales are not known while its images are written, so an image keeps quantiles, and not fixed bins.
A map whose low values are the uncertain ones is negated: a threshold always keeps the values up to it.
"""

import base64
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmseg_vbll.maps import MAPS

# Closer at the ends, where thresholds are set. No two are more than 0.05 apart.
_LEVELS = (1 - np.cos(np.linspace(0, np.pi, 33))) / 2
_SAMPLE, _EDGES = 2**16, 400


def _packed_quantiles(values: np.ndarray) -> str:
    quantiles = np.sort(values)[np.rint(_LEVELS * (len(values) - 1)).astype(int)]
    return base64.b64encode(quantiles.astype("<f4").tobytes()).decode()


def count_values(planes: Mapping[str, np.ndarray], classes: int) -> dict[str, Any]:
    """Summarise one image as JSON, in 0.2 kB for each map, or 0.6 kB with a mask.

    Args:
        planes: `ImageResult.planes`.
        classes: the number of classes, which marks void in the plane `truth`.

    Returns:
        For each group of pixels that is not empty, its `share` of the image and its `quantiles` by map. The groups
        are `all` that have data, the `labelled` and the `wrong`.
    """
    step = math.ceil(math.sqrt(next(iter(planes.values())).size / _SAMPLE))
    planes = {name: values[::step, ::step].ravel() for name, values in planes.items()}
    maps = {name: values for name, values in planes.items() if name in MAPS or name == "suspect"}
    maps |= {name: -values for name, values in maps.items() if name in MAPS and MAPS[name].low_is_uncertain}
    groups = dict(all=planes.get("valid", np.ones(next(iter(planes.values())).shape, bool)))
    if "truth" in planes:
        groups["labelled"] = groups["all"] & (planes["truth"] < classes)
        groups["wrong"] = groups["labelled"] & (planes["truth"] != planes["labels"])
    return {
        group: dict(
            share=float(chosen.mean()),
            quantiles={name: _packed_quantiles(values[chosen]) for name, values in maps.items()},
        )
        for group, chosen in groups.items()
        if chosen.any()
    }


def _merge_map(name: str, counts: Sequence[Mapping[str, Any]], weights: Sequence[float]) -> dict[str, list[float]]:
    groups: dict[str, list[tuple[float, np.ndarray]]] = {}
    for image, weight in zip(counts, weights, strict=True):
        for group, summary in image.items():
            if packed := summary["quantiles"].get(name):
                quantiles = np.frombuffer(base64.b64decode(packed), "<f4")
                groups.setdefault(group, []).append((weight * summary["share"], quantiles))
    pooled = np.concatenate([quantiles for _, quantiles in groups["all"]])
    edges, repeats = np.unique(
        np.quantile(pooled, np.linspace(0, 1, _EDGES), method="nearest"), return_counts=True
    )
    # A value that many pixels share is a step, which needs an edge just below it.
    edges = np.union1d(edges, np.nextafter(edges[repeats > 1], np.float32("-inf")))
    # Through text, each has only the digits that tell it from the next float32.
    merged = dict(edges=edges.astype(str).astype(float).tolist())
    for group, members in groups.items():
        pixels = np.zeros(len(edges))
        for weight, quantiles in members:
            pixels += weight * np.interp(edges, quantiles, _LEVELS, left=0)
        pixels[-1] = sum(weight for weight, _ in members)
        merged[group] = pixels.round(2).tolist()
    return merged


def merge_counts(counts: Sequence[Mapping[str, Any] | None], weights: Sequence[float]) -> dict[str, Any] | None:
    """The page's `run.counts`, or None if an image has no counts.

    Args:
        counts: what `count_values` gave for each image.
        weights: each image's full height × width, with its pixels that have no data.

    Returns:
        For each map, rising `edges`, and for each group the number of its pixels up to each edge.
    """
    images = [image for image in counts if image is not None]
    if len(images) < len(counts):
        return None
    names = dict.fromkeys(name for image in images if image for name in image["all"]["quantiles"])
    return {name: _merge_map(name, images, weights) for name in names}
