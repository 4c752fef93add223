"""Match an export to a model's classes, and to images from elsewhere."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.annotations.draft_list import checksum
from mmseg_vbll.io.annotations.export import AnnotationSet
from mmseg_vbll.io.annotations.names import is_background, match_names
from mmseg_vbll.io.listing import Pair, PathIndex
from mmseg_vbll.io.masks import as_value
from mmseg_vbll.labels.encoding import MaskEncoding


def is_placeholder(name: str) -> bool:
    """Whether it is a name that `init` gives a class that nobody has named."""
    return re.fullmatch(r"class_[-\d_]+|foreground|background", name) is not None


def class_labels(
    export: AnnotationSet, classes: Sequence[str], export_names: Sequence[str], others: Mapping[str, int]
) -> dict[str, int]:
    """The label of each of the export's classes that has one.

    A class is known by its name in `export_names` or in `classes`. `others` has the labels of void and of unknown
    objects, by name.
    """
    tables = [{name: label for label, name in enumerate(names)} for names in (export_names, classes)]
    # A model's own drafts go by its classes, even if it was trained on an export that used those names otherwise.
    if export.originals and export.classes == list(classes):
        tables.reverse()
    own = match_names(export.classes, tables, export.source)
    return own | match_names(
        [name for name in export.classes if name in others or name not in own], [others], export.source
    )


def encoding_by_name(
    export: AnnotationSet,
    classes: Sequence[str],
    export_names: Sequence[str],
    others: Mapping[Any, int],
    ignore_index: int,
    fix: str,
    background: int | None = None,
) -> MaskEncoding:
    """Read the export's masks as these classes. The keys of `others` are class names or mask values."""
    labels = class_labels(export, classes, export_names, {k: v for k, v in others.items() if isinstance(k, str)})
    values = {as_value(key): label for key, label in others.items() if not isinstance(key, str)}
    # Where the export has every class, what is left over can be none of them.
    if {*labels.values()} >= {*range(len(classes))}:
        labels = dict.fromkeys(filter(is_background, export.classes), ignore_index) | labels
    elif background is not None and (own := export.background):
        labels.setdefault(own, background)
        # Two classes that agree on the background agree on the other, if one side has no name for it.
        if len(export.classes) == len(classes) == 2 and labels[own] == background:
            (other,) = {*export.classes} - {own}
            if is_placeholder(other) or is_placeholder(classes[1 - background]):
                labels.setdefault(other, 1 - background)
    unmatched = [
        name for value, name in export.values.items() if name not in (None, *labels) and value not in values
    ]
    if unmatched := list(dict.fromkeys(unmatched)):
        raise DataError(
            f"{export.source} has {', '.join(map(repr, unmatched))}, but the model's classes are "
            f"{', '.join(map(repr, classes))}. {fix}"
        )
    named, indices = (
        {value: labels.get(name or "", ignore_index) for value, name in table.items()}
        for table in (export.values, export.indices)
    )
    return MaskEncoding(named | values, export.by_colour, ignore_index, void_is_stated=True, indices=indices)


def _by_original(inputs: Collection[Path], export: AnnotationSet) -> dict[Path, list[Path]]:
    """The draft of each input that has one. An original that was moved is known by its name and its bytes."""
    real, alike = {os.path.realpath(image): image for image in inputs}, defaultdict(list)
    for image in inputs:
        alike[unicodedata.normalize("NFC", image.name)].append(image)
    found, moved = {}, {}
    for draft, original in export.originals.items():
        if unmoved := real.get(os.path.realpath(original.path)):
            found[unmoved] = [draft]
            continue
        named = alike[unicodedata.normalize("NFC", Path(original.path).name)]
        same = [image for image in named if image.is_file() and checksum(image) == original.checksum]
        if len(same := PathIndex(same).find(original.path)) == 1:
            moved[same[0]] = [draft]
    return moved | found


def _by_path_ending(inputs: Collection[Path], images: Collection[Path]) -> dict[Path, list[Path]]:
    """The match must hold both ways, or a/1.jpg and b/1.jpg would share one annotation."""
    absolute = {image: Path(os.path.abspath(image)) for image in inputs}
    ours, theirs = PathIndex(absolute.values()), PathIndex(images)
    return {
        image: [other for other in theirs.find(path) if ours.find(other) == [path]]
        for image, path in absolute.items()
    }


def pair_with_export(names: Mapping[Path, str], export: AnnotationSet) -> list[Pair]:
    """Give each image its own annotation, or its draft's, or else that of the image named like it."""
    masks: dict[Path, dict[Any, None]] = {image: {} for image in export.unlabelled}
    for pair in (*export.orphans, *export.pairs):
        masks.setdefault(pair.image, {}).update(dict.fromkeys(pair.masks))
    own = {os.path.realpath(image): image for image in masks}
    found = _by_path_ending(names, [image for image in masks if image not in export.originals])
    found |= _by_original(names, export)
    found |= {image: [own[real]] for image in names if (real := os.path.realpath(image)) in own}
    # The ends of their paths cannot tell `a` from `day1/a`, nor a.jpg from a.png. Their whole names can.
    taken, left = {*export.originals, *(other for others in found.values() for other in others)}, defaultdict(set)
    for pair in (pair for pair in (*export.orphans, *export.pairs) if pair.image not in taken):
        left[export.name_of(pair)].add(pair.image)
    pairs = []
    for image, name in names.items():
        others = found[image] or sorted(left[unicodedata.normalize("NFC", name)])
        pairs.append(Pair(name, image, tuple(mask for other in others for mask in masks[other])))
    return pairs
