"""Build `index.html`: one static file with the parts in `review/` and the run's table inside."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib import colormaps

from mmseg_vbll.runs.colour_scales import map_scales
from mmseg_vbll.runs.review_files import ERROR_COLOUR

_PARTS = Path(__file__).with_name("review")
# They share one scope, and run in this order.
_SCRIPTS = (
    *("common", "place", "decided", "marks", "marking", "selection", "summary", "filters", "gallery"),
    *("planes", "stage", "threshold", "layers", "viewer", "main"),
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


def upgraded_page(html: str) -> str:
    """The same run in this release's page. One that holds no run is returned as it is."""
    found = re.search(r'<script type="application/json" id="run">([^<]*)</script>', html)
    return _page_with(found[1]) if found else html


def _page_with(run: str) -> str:
    page, style, *scripts = (
        (_PARTS / name).read_text(encoding="utf-8")
        for name in ("index.html", "style.css", *(f"{script}.js" for script in _SCRIPTS))
    )
    page = page.replace("/* style */", style).replace("/* scripts */", "\n".join(scripts))
    return page.replace("/* run */", run)
