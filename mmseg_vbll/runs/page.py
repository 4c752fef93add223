"""Build `index.html`: one static file with the parts in `review/` and the run's table inside."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib import colormaps

from mmseg_vbll.io.atomic import write_text
from mmseg_vbll.io.text_files import parsing
from mmseg_vbll.runs.colour_scales import map_scales
from mmseg_vbll.runs.image_scores import MEANINGS
from mmseg_vbll.runs.review_files import ERROR_COLOUR
from mmseg_vbll.runs.score_table import Rows, columns_of
from mmseg_vbll.runs.value_counts import merge_counts

PAGE = "index.html"
#: What the page shows of decisions. It is a file apart, so that `decide` need not build the page.
DECISIONS = "decisions.js"
_SCRIPT_START = "document.currentScript.content = "
_PARTS = Path(__file__).with_name("review")
# They share one scope, and run in this order.
_SCRIPTS = (
    *("common", "place", "decided", "marks", "marking", "selection", "summary", "filters", "gallery"),
    *("planes", "stage", "threshold", "layers", "viewer", "main"),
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


def _shortened(text: str) -> float:
    """Five digits halve the file. A large number, such as an area, keeps its whole part."""
    return float(f"{value:.5g}") if abs(value := float(text)) < 1e4 else round(value)


def render_page(
    run: Mapping[str, Any], classes: Sequence[str], palette: Sequence[Sequence[int]], limits: Mapping[str, float]
) -> str:
    """The page's HTML. Its scripts insert all of `run` as text, never as markup."""
    scales = {
        name: vars(scale.spec)
        | dict(bottom=scale.bottom, top=scale.top)
        | dict(colours=colormaps[scale.spec.colours](range(256), bytes=True)[:, :3].tolist())
        for name, scale in map_scales(len(classes), limits).items()
    }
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
    page, style, *scripts = (
        (_PARTS / name).read_text(encoding="utf-8")
        for name in ("index.html", "style.css", *(f"{script}.js" for script in _SCRIPTS))
    )
    page = page.replace("/* style */", style).replace("/* scripts */", "\n".join(scripts))
    return page.replace("/* run */", run)


def write_decisions(folder: Path, **content: Any) -> None:
    """Write decisions.js. The entries that are not given are empty."""
    empty = dict(version=1, promise=None, warnings=[], accept=[], review=[], audited=[], dice={}, audit=[])
    write_text(folder / DECISIONS, f"{_SCRIPT_START}{json.dumps(empty | content, separators=(',', ':'))};\n")


def read_decisions(root: Path) -> dict[str, Any]:
    """The content of a run's decisions.js, if it has one."""
    path = root / DECISIONS
    with parsing(path, "a script of ours"):
        text = path.read_text(encoding="utf-8") if path.exists() else "{}"
        return dict(json.loads(text.removeprefix(_SCRIPT_START).rstrip(";\n")))
