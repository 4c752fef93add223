"""Drafts as COCO's JSON, in the layout that CVAT imports: a run-length encoding for each class of each image."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from mmseg_vbll.io.atomic import write_text
from mmseg_vbll.io.drafts.images import Draft, ImageCopies
from mmseg_vbll.io.drafts.legend import Legend
from mmseg_vbll.io.masks import count_values


def _annotation(region: np.ndarray) -> dict[str, Any]:
    encoded = coco_mask.encode(region.view(np.uint8))
    return dict(
        segmentation=dict(size=encoded["size"], counts=encoded["counts"].decode()),
        area=int(coco_mask.area(encoded)),
        bbox=coco_mask.toBbox(encoded).tolist(),
        # Tools keep a crowd as a mask. They would turn anything else into polygons, which have no holes.
        iscrowd=1,
    )


def write(folder: Path, drafts: Iterable[Draft], legend: Legend, copies: ImageCopies) -> None:
    ids = {label: number for number, label in enumerate(legend.entries, 1)}
    categories = [
        dict(id=ids[label], name=name, supercategory="", color=f"#{bytes(colour).hex()}")
        for label, (name, colour) in legend.entries.items()
    ]
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for number, draft in enumerate(drafts, 1):
        labels, file_name = (
            np.asfortranarray(draft.labels),
            "".join(copies.write(draft, folder / "images/default")),
        )
        images.append(dict(id=number, file_name=file_name, height=labels.shape[0], width=labels.shape[1]))
        for label in count_values(draft.labels)[0].tolist():
            if label != legend.background:
                links = dict(id=len(annotations) + 1, image_id=number, category_id=ids[label])
                annotations.append(links | _annotation(labels == label))
    content = dict(info={}, licenses=[], categories=categories, images=images, annotations=annotations)
    write_text(folder / "annotations/instances_default.json", json.dumps(content))
