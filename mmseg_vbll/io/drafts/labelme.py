"""Drafts as labelme's JSON, with a polygon for each region."""

import json
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from mmseg_vbll.io.annotations.names import BACKGROUND, IGNORED
from mmseg_vbll.io.atomic import write_text
from mmseg_vbll.io.drafts.images import Draft, ImageCopies
from mmseg_vbll.io.drafts.legend import Legend
from mmseg_vbll.io.drafts.outlines import outlines

# The version of labelme whose files these are like.
_VERSION = "5.0.0"
_BACKGROUND = "_background_"


def _shape(label: str, points: np.ndarray) -> dict[str, Any]:
    # A dot or a straight line has too few corners for a polygon.
    kind = "polygon" if len(points) > 2 else "rectangle"
    corners = points if kind == "polygon" else np.array([points.min(0), points.max(0) + 0.9])
    return dict(label=label, points=corners.tolist(), group_id=None, shape_type=kind, flags={})


def write(folder: Path, drafts: Iterable[Draft], legend: Legend, copies: ImageCopies) -> None:
    names = {label: _BACKGROUND if name == BACKGROUND else name for label, (name, _) in legend.entries.items()}
    for draft in drafts:
        name, suffix = copies.write(draft, folder)
        content = dict(
            version=_VERSION,
            flags={},
            shapes=[_shape(names[label], points) for label, points in outlines(draft.labels, legend.background)],
            imagePath=PurePosixPath(name).name + suffix,
            imageData=None,
            imageHeight=draft.labels.shape[0],
            imageWidth=draft.labels.shape[1],
        )
        write_text(folder / f"{name}.json", json.dumps(content))
    # labelme's converters require these two first.
    listed = dict.fromkeys([IGNORED, _BACKGROUND, *names.values()])
    write_text(folder / "labels.txt", "".join(f"{name}\n" for name in listed))
