"""Drafts as PNG: images/ and masks/, whose classes are in drafts.json."""

from collections.abc import Sequence
from pathlib import Path

from mmseg_vbll.io.annotations.draft_list import FILE_NAME, DraftList
from mmseg_vbll.io.annotations.drawing import VOID
from mmseg_vbll.io.annotations.export import AnnotationSet
from mmseg_vbll.io.annotations.voc import VOID_COLOUR
from mmseg_vbll.io.listing import Pair, pair_files, without_extension
from mmseg_vbll.io.masks import Value, as_value

IMAGES, MASKS = "images", "masks"


def read(root: Path, files: Sequence[Path]) -> AnnotationSet | None:
    if not (drafts := DraftList.read(root)) or drafts.reader != "png":
        return None
    # By colour, since an editor may renumber the palette.
    values: dict[Value, str | None] = {as_value(colour): name for name, colour in drafts.classes.items()}
    export = AnnotationSet("png", root, values | {VOID_COLOUR: None}, [root / FILE_NAME], by_colour=True)
    export.indices = {**dict(enumerate(drafts.classes)), VOID: None}
    pairing = pair_files(root / IMAGES, root / MASKS)
    for pair in pairing.pairs:
        export.add("train", pair) if pair.masks else export.unlabelled.append(pair.image)
    for mask in pairing.unused:
        name = without_extension(mask.relative_to(root / MASKS).as_posix())
        export.orphans.append(Pair(name, root / IMAGES / f"{name}.jpg", (mask,)))
    return export
