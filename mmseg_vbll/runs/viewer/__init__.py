"""The image viewer that our pages share: its scripts and styles, and the data that they read.

A plane is an H×W array of labels or of a map.
"""

import base64
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import cv2
import imagecodecs
import numpy as np

from mmseg_vbll.maps import MAPS
from mmseg_vbll.runs.drawing import colour_table, map_scales

_VIEWER = Path(__file__).parent


def assemble_page(folder: Path, scripts: Sequence[str]) -> str:
    """A folder's index.html as one file, with the viewer's styles and scripts ahead of the folder's own.

    style.css replaces `/* style */`, and NAME.js for each of `scripts` replaces `/* scripts */`. The scripts share
    one scope, and run in order.
    """

    def joined(paths: Iterable[Path]) -> str:
        return "\n".join(path.read_text(encoding="utf-8") for path in paths)

    shared = [_VIEWER / f"{name}.js" for name in ("elements", "planes", "stage")]
    page = joined([folder / "index.html"])
    page = page.replace("/* style */", joined([_VIEWER / "base.css", folder / "style.css"]))
    return page.replace("/* scripts */", joined([*shared, *(folder / f"{name}.js" for name in scripts)]))


def describe_scales(classes: int, limits: Mapping[str, float], raw_posterior: bool) -> dict[str, dict[str, Any]]:
    """`map_scales` as JSON, each with its 256 colours."""
    return {
        name: vars(scale.spec)
        | dict(bottom=scale.bottom, top=scale.top, colours=colour_table(scale.spec.colours).tolist())
        for name, scale in map_scales(classes, limits, raw_posterior).items()
    }


def pack_plane(name: str, values: np.ndarray) -> dict[str, Any]:
    """Compress a plane. A map is quantised to bytes: value = first + (last − first)·(code/255)^power."""
    if values.dtype.kind != "f":
        codes, about = values.astype("<u2"), {}
    else:
        # The page leaves out NaN by the plane `valid`.
        if (holes := np.isnan(values)).any():
            values = np.where(holes, 0 if holes.all() else np.nanmin(values), values)
        first, last = float(values.min()), float(values.max())
        first, last = (last, first) if name in MAPS and MAPS[name].low_is_uncertain else (first, last)
        shares = values - first
        shares /= last - first or 1
        # Most maps crowd at their certain end, where squaring gives finer steps.
        power = 2 if shares.mean() < 1 / 3 else 1
        codes = cv2.convertScaleAbs(shares if power == 1 else np.sqrt(shares, out=shares), alpha=255)
        # Differences from the row above compress to about half.
        codes, about = np.diff(codes, axis=0, prepend=np.uint8(0)), dict(first=first, last=last, power=power)
    return about | dict(codes=deflated(codes))


def deflated(values: np.ndarray) -> str:
    """An array's bytes as text, which the scripts' `inflated` reads."""
    return base64.b64encode(imagecodecs.deflate_encode(values.tobytes(), level=1)).decode()
