"""Drafts as mask files: palette PNGs, and CVAT's "Segmentation mask 1.1"."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from mmseg_vbll.errors import ConfigError
from mmseg_vbll.io.annotations import png, voc
from mmseg_vbll.io.annotations.names import BACKGROUND
from mmseg_vbll.io.atomic import atomic_write, write_text
from mmseg_vbll.io.drafts.images import Draft, ImageCopies
from mmseg_vbll.io.drafts.legend import Colour, Legend
from mmseg_vbll.io.masks import spelled

_BLACK = (0, 0, 0)


def _write_mask(path: Path, labels: np.ndarray, colours: Mapping[int, Colour], mode: str) -> None:
    mask = Image.fromarray(labels.astype(np.uint8))
    mask.putpalette([part for index in range(256) for part in colours.get(index, voc.VOID_COLOUR)])
    (text := PngImagePlugin.PngInfo()).add_text("Software", voc.DRAFT_TAG)
    with atomic_write(path) as file:
        mask.convert(mode).save(file, "PNG", pnginfo=text)


def write_png(folder: Path, drafts: Iterable[Draft], legend: Legend, copies: ImageCopies) -> None:
    for draft in drafts:
        name, _ = copies.write(draft, folder / png.IMAGES)
        _write_mask(folder / png.MASKS / f"{name}.png", draft.labels, dict(enumerate(legend.colours)), "P")


def write_cvat(folder: Path, drafts: Iterable[Draft], legend: Legend, copies: ImageCopies) -> None:
    for name in legend.names:
        if ":" in name or name.startswith("#") or name == "ignored":
            raise ConfigError(
                f"CVAT's labelmap.txt cannot hold the class {name!r}. Choose coco: CVAT reads it too."
            )
    drawn = {label: entry for label, entry in legend.entries.items() if label != legend.background}
    blank = {} if legend.background is None else {legend.background: _BLACK}
    classes = {label: colour for label, (_, colour) in drawn.items()} | blank
    # CVAT makes a shape of each object. Without objects, the background would be a shape too.
    objects = {label: voc.voc_colour(number) for number, label in enumerate(drawn, 1)} | blank
    names = []
    for draft in drafts:
        name, _ = copies.write(draft, folder / voc.IMAGES)
        _write_mask(folder / voc.MASKS / f"{name}.png", draft.labels, classes, "RGB")
        _write_mask(folder / "SegmentationObject" / f"{name}.png", draft.labels, objects, "RGB")
        names.append(name)
    write_text(folder / "ImageSets/Segmentation/default.txt", "".join(f"{name}\n" for name in names))
    lines = [f"{name}:{spelled(colour)}::\n" for name, colour in [(BACKGROUND, _BLACK), *drawn.values()]]
    write_text(folder / "labelmap.txt", "".join(lines))
