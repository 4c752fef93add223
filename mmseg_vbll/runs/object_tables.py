"""A run's objects as users get them: objects.csv, counts.csv, COCO and GeoJSON."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import shapely

from mmseg_vbll.io.annotations.outlines import joined
from mmseg_vbll.io.listing import OBJECTS_COCO
from mmseg_vbll.io.tables import as_cell, as_text, format_table
from mmseg_vbll.objects.finding import FoundObject

if TYPE_CHECKING:
    from mmseg_vbll.runs.folder import RunFolder

OBJECTS, COUNTS, GEOJSON = "objects.csv", "counts.csv", "objects.geojson"
OBJECT_FILES = (OBJECTS, COUNTS, OBJECTS_COCO, GEOJSON)
_VERSION = 1
_COLUMNS = ("name", "object", "class", "pixels", "confidence", "left", "top", "width", "height", "x", "y")
#: What `decide` says of an object, by its letter: its `decision`, and any `verdict`.
OUTCOMES = dict(a=("accept", None), r=("review", None), t=("audited", "real"), f=("audited", "false"))


@dataclass(frozen=True)
class ObjectDecisions:
    """What `decide` adds to the tables.

    Attributes:
        outcomes: for each image, a letter of `OUTCOMES` for each of its objects.
        intervals: for an image and a label, the bounds of its count and then of its pixels. NaN if there are none.
    """

    outcomes: Mapping[str, str]
    intervals: Mapping[tuple[str, int], Sequence[float]] = field(default_factory=dict)


def _rows(run: "RunFolder", decided: ObjectDecisions | None) -> Iterator[tuple[int, FoundObject, dict[str, Any]]]:
    """Each object, after its image's place in the sorted names, and before its row."""
    names = run.spec.object_names
    for index, name in enumerate(run.table.names):
        for number, found in enumerate(run.objects(name), 1):
            row = dict(name=name) | found.as_row(number, names) | dict(area_m2=found.area_m2)
            if decided:
                row["decision"], row["verdict"] = OUTCOMES[decided.outcomes[name][number - 1]]
            yield index, found, row


def _count_rows(run: "RunFolder", decided: ObjectDecisions | None) -> Iterator[dict[str, Any]]:
    pixel_areas = run.table.numbers("area_m2") / np.maximum(run.table.numbers("pixels"), 1)
    for name, pixel_area in zip(run.table.names, pixel_areas.tolist(), strict=True):
        for label, class_name in run.spec.object_names.items():
            objects = [found for found in run.objects(name) if found.label == label]
            row: dict[str, Any] = {"name": name, "class": class_name, "count": len(objects)}
            row["pixels"] = sum(found.pixels for found in objects)
            row["area_m2"] = sum(found.area_m2 or 0.0 for found in objects) if pixel_area > 0 else None
            bounds = decided.intervals.get((name, label), ()) if decided else ()
            for column, bound in zip(
                ("count_low", "count_high", "pixels_low", "pixels_high"), bounds, strict=False
            ):
                row[column] = None if math.isnan(bound) else round(bound)
                if column.startswith("pixels") and bound * pixel_area >= 0:
                    row[column.replace("pixels", "area_m2")] = bound * pixel_area
            yield row


def _table(columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> str:
    formats = [as_text if column in ("name", "class") else as_cell for column in columns]
    cells = (
        [format(row.get(column, "")) for format, column in zip(formats, columns, strict=True)] for row in rows
    )
    return format_table(columns, cells)


def _json(head: Mapping[str, Any], key: str, entries: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    """`head` with the `entries` under `key`, in pieces, since they may not fit in memory."""
    yield f'{json.dumps(head)[:-1]}, "{key}": ['
    for index, entry in enumerate(entries):
        yield f"{',' if index else ''}\n{json.dumps(entry, separators=(',', ':'))}"
    yield "\n]}\n"


def _coco(run: "RunFolder") -> Iterator[str]:
    def image(number: int, name: str) -> dict[str, Any]:
        suffix, (height, width) = run.source(name).suffix, run.size(name)
        return dict(id=number, file_name=name.removesuffix(suffix) + suffix, height=height, width=width)

    def annotations() -> Iterator[dict[str, Any]]:
        for number, (index, found, row) in enumerate(_rows(run, None), 1):
            rings = [shapely.get_coordinates(ring)[:-1] for ring in shapely.get_rings(found.outline)]
            links = dict(id=number, image_id=index + 1, category_id=found.label + 1, object=row["object"])
            shape = dict(
                area=found.pixels, bbox=found.box, iscrowd=0, segmentation=[joined(rings).ravel().tolist()]
            )
            yield links | dict(score=found.confidence) | shape

    head = dict(
        info=dict(description="Objects that mmseg-vbll has predicted", version=str(_VERSION)),
        licenses=[],
        categories=[
            dict(id=label + 1, name=name, supercategory="") for label, name in run.spec.object_names.items()
        ],
        images=[image(number, name) for number, name in enumerate(run.table.names, 1)],
    )
    return _json(head, "annotations", annotations())


def _features(run: "RunFolder", decided: ObjectDecisions | None) -> Iterator[dict[str, Any]]:
    for _, found, row in _rows(run, decided):
        if found.location:
            yield dict(type="Feature", properties=row, geometry=shapely.geometry.mapping(found.location))


def write_object_files(
    run: "RunFolder", decided: ObjectDecisions | None = None, folder: Path | None = None
) -> dict[str, int]:
    """Returns each class's number of objects. `folder` is as for `run.save`."""
    ground = ["area_m2"] if "area_m2" in run.table.columns else []
    columns = [*_COLUMNS, *ground, *(("decision", "verdict") if decided else ())]
    run.write_summary(OBJECTS, _table(columns, (row for *_, row in _rows(run, decided))), folder)
    endings = ("", "_low", "_high") if decided else ("",)
    columns = ["name", "class", *(name + ending for name in ("count", "pixels", *ground) for ending in endings)]
    counts = list(_count_rows(run, decided))
    run.write_summary(COUNTS, _table(columns, counts), folder)
    if any(run.record(name).located for name in run.table.names):
        head = dict(type="FeatureCollection", format_version=_VERSION)
        run.write_summary(GEOJSON, _json(head, "features", _features(run, decided)), folder)
    # Decisions change nothing in it.
    if OBJECTS_COCO not in run.checksums:
        run.write_summary(OBJECTS_COCO, _coco(run), folder)
    return {
        name: sum(row["count"] for row in counts if row["class"] == name)
        for name in run.spec.object_names.values()
    }
