"""Build `index.html`: one static file with the parts in `review/` and the run's table inside."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib import colormaps

from mmseg_vbll.visualization.review_files import ERROR_COLOUR
from mmseg_vbll.visualization.scales import map_scales

_PARTS = Path(__file__).with_name("review")
_SCRIPTS = ("common.js", "summary.js", "planes.js", "stage.js", "viewer.js", "gallery.js")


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
    # Shorter numbers halve the file.
    content = json.loads(json.dumps(run), parse_float=lambda text: float(f"{float(text):.5g}"))
    content |= dict(classes=classes, palette=palette, scales=scales, errorColour=ERROR_COLOUR)
    text = json.dumps(content, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    page, style, *scripts = (
        (_PARTS / name).read_text(encoding="utf-8") for name in ("index.html", "style.css", *_SCRIPTS)
    )
    return page.replace("/* style */", style).replace(
        "/* scripts */", "\n".join([f"const run = {text};", *scripts])
    )
