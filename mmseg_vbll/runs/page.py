"""The review page: index.html with the run's table inside, and the scripts and thumbnails that it loads.

Its data are scripts, since a page on file:// may neither fetch a file nor read an image's pixels. A plane is an
H×W array of labels or of a map, subsampled if the image is large.
"""

import base64
import io
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import shapely
from PIL import Image

from mmseg_vbll.io.atomic import write_text
from mmseg_vbll.io.text_files import parsing
from mmseg_vbll.objects.finding import FoundObject
from mmseg_vbll.runs.drawing import ERROR_COLOUR, heat_map, with_errors, with_outlines
from mmseg_vbll.runs.image_result import view_step
from mmseg_vbll.runs.score_table import MEANINGS, Rows, columns_of
from mmseg_vbll.runs.value_counts import merge_counts
from mmseg_vbll.runs.viewer import assemble_page, deflated, describe_scales, pack_plane

PAGE = "index.html"
#: What the page shows of decisions. It is a file apart, so that `decide` need not build the page.
DECISIONS = "decisions.js"
_SCRIPT_START = "document.currentScript.content = "
_THUMBNAIL_WIDTH, _THUMBNAIL_HEIGHT = 200, 150
# Each takes about 22 bytes of the page.
_MOST_LISTED_OBJECTS = 50_000
_PARTS = Path(__file__).with_name("review")
_SCRIPTS = (
    *("common", "place", "decided", "marks", "marking", "selection", "objects", "summary", "filters", "gallery"),
    *("loading", "threshold", "outlines", "layers", "viewer", "main"),
)


def describe_images(rows: Rows) -> dict[str, Any]:
    """The entries of the page's `run` that hold the images' scores."""
    columns, records = [name for name in columns_of(rows) if name != "decision"], [record for record, _ in rows]
    images = []
    for record, scores in rows:
        class_dice = dict(enumerate(record.class_dice))
        classes = [[*row, class_dice.get(int(row[0]))] for row in record.classes]
        images.append((record.name, record.size, [scores.get(name) for name in columns], classes))
    return dict(
        images=images,
        georeferenced=[record.name for record in records if record.georeferenced],
        columns=columns,
        meanings=MEANINGS,
        counts=merge_counts([record.counts for record in records], [math.prod(record.size) for record in records]),
    )


def describe_objects(
    rows: Rows, objects_of: Callable[[str], Sequence[FoundObject]], names: Mapping[int, str]
) -> dict[str, Any]:
    """The entry of the page's `run` for the gallery of objects. Of too many, it lists each class's two ends."""
    tables = [np.empty((0, 4))]
    for row, (record, _) in enumerate(rows):
        numbered = enumerate(objects_of(record.name), 1)
        tables.append(
            np.reshape([(row, number, each.label, each.confidence) for number, each in numbered], (-1, 4))
        )
    table, ends = np.concatenate(tables), _MOST_LISTED_OBJECTS // (2 * len(names))
    table, count = table[np.argsort(table[:, 3], kind="stable")], len(table)
    if count > _MOST_LISTED_OBJECTS:
        middles = [np.flatnonzero(table[:, 2] == label)[ends:-ends] for label in names]
        table = np.delete(table, np.concatenate(middles), axis=0)
    listed = [[*map(int, keys), confidence] for *keys, confidence in table.tolist()]
    step = max((view_step(record.size) for record, _ in rows), default=1)
    return dict(version=1, names=names, count=count, ends=ends, step=step, listed=listed)


def _shortened(text: str) -> float:
    """Five digits halve the file. A large number, such as an area, keeps its whole part."""
    return float(f"{value:.5g}") if abs(value := float(text)) < 1e4 else round(value)


def render_page(
    run: Mapping[str, Any], classes: Sequence[str], palette: Sequence[Sequence[int]], limits: Mapping[str, float]
) -> str:
    """The page's HTML. Its scripts insert all of `run` as text, never as markup."""
    scales = describe_scales(len(classes), limits, run.get("rawPosterior", False))
    content = json.loads(json.dumps(run), parse_float=_shortened)
    # The counts' edges differ in their last digits.
    content |= dict(counts=run.get("counts"), classes=classes, palette=palette, scales=scales)
    text = json.dumps(content | dict(errorColour=ERROR_COLOUR), separators=(",", ":"), allow_nan=False)
    return _page_with(text.replace("<", "\\u003c"))


def refresh_page(root: Path, folder: Path) -> None:
    """Write the page of the run in `root` into `folder`, with the scripts that read today's decisions.js."""
    if (root / PAGE).is_file():
        html = (root / PAGE).read_text(encoding="utf-8")
        match = re.search(r'<script type="application/json" id="run">([^<]*)</script>', html)
        write_text(folder / PAGE, _page_with(match[1]) if match else html)


def _page_with(run: str) -> str:
    """The parts in review/ as one file, with this JSON inside."""
    return assemble_page(_PARTS, _SCRIPTS).replace("/* run */", run)


def write_decisions(folder: Path, **content: Any) -> None:
    """Write decisions.js. The entries that are not given are empty."""
    empty: dict[str, Any] = dict(
        version=1, promise=None, warnings=[], accept=[], review=[], audited=[], dice={}, audit=[]
    )
    write_text(folder / DECISIONS, f"{_SCRIPT_START}{json.dumps(empty | content, separators=(',', ':'))};\n")


def read_decisions(root: Path) -> dict[str, Any]:
    """The content of a run's decisions.js, if it has one."""
    path = root / DECISIONS
    with parsing(path, "a script of ours"):
        text = path.read_text(encoding="utf-8") if path.exists() else "{}"
        return dict(json.loads(text.removeprefix(_SCRIPT_START).rstrip(";\n")))


def _jpeg(picture: np.ndarray, quality: int) -> bytes:
    file = io.BytesIO()
    Image.fromarray(picture).save(file, "JPEG", quality=quality, subsampling=0)
    return file.getvalue()


def _pack_objects(objects: Sequence[FoundObject], step: int) -> dict[str, Any]:
    """`moves` lead from point to point. `rings` index the points, and `firstRings` the rings, by their starts."""
    _, points, (rings, first_rings) = shapely.to_ragged_array([each.outline for each in objects])
    return dict(
        rows=[(each.label, each.pixels, each.confidence, each.area_m2, *each.box) for each in objects],
        # Points lie on half pixels, so their sums are exact.
        moves=deflated(np.diff(points, axis=0, prepend=0).astype("<f4")),
        rings=rings.tolist(),
        firstRings=first_rings.tolist(),
        step=step,
    )


def planes_script(
    picture: np.ndarray, planes: Mapping[str, np.ndarray], objects: Sequence[FoundObject] = (), step: int = 1
) -> str:
    """The script that holds one image's RGB picture and its planes, which have the same size, and its objects.

    The objects are in the image's own pixels, of which the planes have every `step`-th.
    """
    height, width = picture.shape[:2]
    content = dict(
        width=width,
        height=height,
        picture=base64.b64encode(_jpeg(picture, 90)).decode(),
        planes={name: pack_plane(name, values) for name, values in planes.items()},
    )
    if objects:
        content["objects"] = _pack_objects(objects, step)
    return f"{_SCRIPT_START}{json.dumps(content)};\n"


def thumbnail(picture: np.ndarray, planes: Mapping[str, np.ndarray], palette: Sequence[Sequence[int]]) -> bytes:
    """A JPEG of the image, its prediction, and its errors or else its uncertainty."""
    height, width = picture.shape[:2]
    scale = min(_THUMBNAIL_WIDTH / width, _THUMBNAIL_HEIGHT / height)
    size = max(round(width * scale), 1), max(round(height * scale), 1)

    def fitted(values: np.ndarray) -> np.ndarray:
        return cv2.resize(values, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR)

    backdrop = fitted(picture)
    if "depth" in planes:
        depth, spread = planes["depth"], np.hypot(planes["aleatoric_std"], planes["epistemic_std"])
        others = [
            heat_map(fitted(values / np.fmax.reduce(values, None)), colours, backdrop)
            for values, colours in ((depth, "turbo"), (spread, "magma"))
        ]
    else:
        labels = cv2.resize(planes["labels"].astype(np.uint16), size, interpolation=cv2.INTER_NEAREST_EXACT)
        others = [with_outlines(backdrop, labels, palette)]
        if "truth" in planes:
            others.append(fitted(with_errors(picture, planes["labels"], planes["truth"], len(palette))))
        else:
            doubt = (1 - planes["confidence"]) / min(1 - 1 / len(palette), 0.7)
            others.append(heat_map(fitted(doubt), "magma", backdrop))
    return _jpeg(np.hstack([backdrop, *others]), 80)
