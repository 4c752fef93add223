"""Find an image's objects. A large one is cleaned in overlapping tiles, and traced by GDAL a row at a time."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import rasterio
import shapely
from rasterio import features

from mmseg_vbll.io.geotiff import Grid, geotiff_writer, open_raster
from mmseg_vbll.objects.cleaning import clean
from mmseg_vbll.objects.confidence import confidence_of, evidence
from mmseg_vbll.objects.probability import Probabilities
from mmseg_vbll.objects.settings import Cleaning, ObjectSpec

TILE_SIDE = 2048
# A tile's margin has to hold the holes and the touching objects that cross its edge.
_LEAST_MARGIN, _MOST_MARGIN = 128, 1024
# An outline keeps 0.35 pixels from every pixel's centre, so moving it by less changes no pixel,
# and makes no two lines cross.
_HARMLESS_SHIFT = 0.3

Box = tuple[slice, slice]


@dataclass(frozen=True)
class FoundObject:
    """Places are in pixels from the image's top left corner, so the first pixel's centre is at 0.5, 0.5.

    Attributes:
        label: its class, or the number of classes if it is of none.
        pixels: its size.
        confidence: from 0 to 1, that it is real.
        box: left, top, width and height.
        centre: x and y.
        outline: it holds the centres of the object's pixels, and of no others.
        area_m2: its size on the ground, if that is known.
        location: its outline in longitude and latitude, likewise.
    """

    label: int
    pixels: int
    confidence: float
    box: Sequence[int]
    centre: Sequence[float]
    outline: shapely.Polygon
    area_m2: float | None = None
    location: shapely.Geometry | None = None

    def gaps_to(self, box: Box) -> tuple[int, int, int, int]:
        """How far inside the top, bottom, left and right of `box` it lies."""
        (left, top, width, height), (rows, columns) = self.box, box
        return top - rows.start, rows.stop - top - height, left - columns.start, columns.stop - left - width

    def may_touch(self, box: Box) -> bool:
        (*_, width, height), gaps = self.box, self.gaps_to(box)
        return min(gaps[:2]) > -height and min(gaps[2:]) > -width

    def as_row(self, number: int, names: Mapping[int, str]) -> dict[str, Any]:
        """Its columns of objects.csv. `number` counts an image's objects from 1."""
        row = {"object": number, "class": names[self.label], "pixels": self.pixels, "confidence": self.confidence}
        return row | dict(
            zip(("left", "top", "width", "height", "x", "y"), (*self.box, *self.centre), strict=True)
        )


def _grown(box: Box, margin: int, size: Sequence[int]) -> Box:
    rows, columns = (
        slice(max(span.start - margin, 0), min(span.stop + margin, side))
        for span, side in zip(box, size, strict=True)
    )
    return rows, columns


def _within(box: Box, outer: Box) -> Box:
    """The same pixels, counted from the corner of `outer`."""
    rows, columns = (slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True))
    return rows, columns


def _cleaned_tile(
    probabilities: Probabilities, cleanings: Mapping[int, Cleaning], unknown: int, tile: Box
) -> np.ndarray:
    """Bytes that are 0 outside the objects, and count `cleanings` from 1 inside them."""
    reach = max(
        3 * each.smoothing + 8 * math.sqrt(max(each.least_size, each.fill_holes)) for each in cleanings.values()
    )
    outer = _grown(tile, int(np.clip(reach, _LEAST_MARGIN, _MOST_MARGIN)), probabilities.size)
    labels = probabilities.labels(outer)
    codes = np.zeros(labels.shape, np.uint8)
    for code, (label, cleaning) in enumerate(cleanings.items(), 1):
        predicted = np.ones(labels.shape, bool) if label == unknown else labels == label
        left, top, width, height = cv2.boundingRect(predicted.view(np.uint8))
        if not width:
            continue
        part = np.s_[top : top + height, left : left + width]
        part = _grown(part, math.ceil(6 * cleaning.smoothing) + 2, labels.shape)
        rows, columns = (slice(a.start + b.start, a.stop + b.start) for a, b in zip(part, outer, strict=True))
        mask = clean(probabilities.of(label, (rows, columns)), cleaning)
        # Where two classes claim a pixel, the predicted one has it.
        codes[part][mask & (predicted[part] | (codes[part] == 0))] = code
    return codes[_within(tile, outer)]


def _traced(
    probabilities: Probabilities, cleanings: Mapping[int, Cleaning], unknown: int, scratch: Path | None
) -> Iterator[tuple[Any, float]]:
    """Each connected region, as a GeoJSON polygon along its pixels' sides, with its code from `_cleaned_tile`."""
    size = probabilities.size
    down, across = ([slice(at, min(at + TILE_SIDE, side)) for at in range(0, side, TILE_SIDE)] for side in size)
    boxes = itertools.product(down, across)
    tiles = ((box, _cleaned_tile(probabilities, cleanings, unknown, box)) for box in boxes)
    if scratch is None:
        codes = np.zeros(size, np.uint8)
        for tile, values in tiles:
            codes[tile] = values
        yield from features.shapes(codes, codes > 0, connectivity=8)
        return
    try:
        with geotiff_writer(scratch, Grid(size, None, None), ["codes"], np.uint8, 0) as write:
            for (rows, columns), values in tiles:
                write(rows.start, columns.start, [values])
        with open_raster(scratch) as file:
            yield from features.shapes(rasterio.band(file, 1), rasterio.band(file, 1), connectivity=8)
    finally:
        scratch.unlink(missing_ok=True)


def _cut_corners(ring: np.ndarray) -> np.ndarray:
    """Replace each corner of a closed staircase with the points half a pixel before and after it."""
    halves = np.sign(np.diff(ring, axis=0)) / 2
    return np.stack([ring[:-1] + halves, ring[1:] - halves], 1).reshape(-1, 2)


def find_regions(
    probabilities: Probabilities, spec: ObjectSpec, zoom: float = 1, scratch: Path | None = None
) -> Iterator[tuple[int, shapely.Polygon]]:
    """Each object's label, and its polygon along its pixels' sides. Unknown objects may lie on others."""
    for labels in ([label for label in spec.learned if label != spec.unknown], {spec.unknown} & {*spec.learned}):
        if cleanings := {label: spec.cleaning(label, zoom) for label in labels}:
            by_code = dict(enumerate(cleanings, 1))
            for geometry, code in _traced(probabilities, cleanings, spec.unknown, scratch):
                shell, *holes = map(shapely.linearrings, geometry["coordinates"])
                label, region = by_code[int(code)], shapely.polygons(shell, holes or None)
                if region.area >= cleanings[label].least_size:
                    yield label, region


def find_objects(
    planes: Mapping[str, Any], spec: ObjectSpec, zoom: float = 1, scratch: Path | None = None
) -> list[FoundObject]:
    """An image's objects, the most confident first.

    Args:
        planes: as for Probabilities.
        spec: which objects.
        zoom: how many times as wide things are in this image as in training.
        scratch: the name of a temporary file, for an image that is too large to hold.
    """
    probabilities, found = Probabilities(planes, len(spec.classes)), []
    for label, region in find_regions(probabilities, spec, zoom, scratch):
        shell, *holes = (_cut_corners(shapely.get_coordinates(ring)) for ring in shapely.get_rings(region))
        left, top, right, bottom = map(int, region.bounds)
        found.append(
            FoundObject(
                label,
                round(region.area),
                confidence_of(evidence(region, label, probabilities, zoom)),
                (left, top, right - left, bottom - top),
                tuple(round(value, 2) for value in region.centroid.coords[0]),
                shapely.Polygon(shell, holes).simplify(_HARMLESS_SHIFT, preserve_topology=False),
            )
        )
    return sorted(found, key=lambda each: (-each.confidence, *each.box, each.label))


def numbered(objects: Mapping[int, FoundObject], box: Box) -> np.ndarray:
    """Those rows and columns of the image, with each object's key, from 1, on its pixels. The rest is 0."""
    rows, columns = box
    numbers = np.zeros((rows.stop - rows.start, columns.stop - columns.start), np.int32)
    if shapes := [(found.outline, number) for number, found in objects.items()]:
        features.rasterize(shapes, out=numbers, transform=rasterio.Affine.translation(columns.start, rows.start))
    return numbers
