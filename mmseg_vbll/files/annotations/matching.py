"""Match an export to a model's classes, and to images from elsewhere."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmseg_vbll.errors import DataError
from mmseg_vbll.files.annotations.export import Export
from mmseg_vbll.files.annotations.names import is_background, match_names
from mmseg_vbll.files.listing import Pair, PathIndex
from mmseg_vbll.files.masks import MaskEncoding, Value, as_value


def class_labels(
    export: Export, classes: Sequence[str], export_names: Sequence[str], others: Mapping[str, int]
) -> dict[str, int]:
    """The label of each of the export's classes that has one.

    A class is known by its name in `export_names` or in `classes`. `others` has the labels of void and of unknown
    objects, by name.
    """
    tables = [{name: label for label, name in enumerate(names)} for names in (export_names, classes)]
    own = match_names(export.classes, tables, export.source)
    return own | match_names(
        [name for name in export.classes if name in others or name not in own], [others], export.source
    )


def encoding_by_name(
    export: Export,
    classes: Sequence[str],
    export_names: Sequence[str],
    others: Mapping[Any, int],
    ignore_index: int,
    fix: str,
) -> MaskEncoding:
    """Read the export's masks as these classes. The keys of `others` are class names or mask values."""
    labels = class_labels(export, classes, export_names, {k: v for k, v in others.items() if isinstance(k, str)})
    values = {as_value(key): label for key, label in others.items() if not isinstance(key, str)}
    # Where the export has every class, what is left over can be none of them.
    if {*labels.values()} >= {*range(len(classes))}:
        labels = dict.fromkeys(filter(is_background, export.classes), ignore_index) | labels
    unmatched = [
        name for value, name in export.values.items() if name not in (None, *labels) and value not in values
    ]
    if unmatched := list(dict.fromkeys(unmatched)):
        raise DataError(
            f"{export.source} has {', '.join(map(repr, unmatched))}, but the model's classes are "
            f"{', '.join(map(repr, classes))}. {fix}"
        )
    named: dict[Value, int] = {
        value: labels.get(name or "", ignore_index) for value, name in export.values.items()
    }
    return MaskEncoding(named | values, export.by_colour, ignore_index, void_is_stated=True)


def pair_with_export(names: Mapping[Path, str], export: Export) -> list[Pair]:
    """Give each image its own annotation or, if it is no file of the export, that of the image named like it."""
    masks: dict[Path, dict[Any, None]] = {image: {} for image in export.unlabelled}
    for pair in (*export.orphans, *export.pairs):
        masks.setdefault(pair.image, {}).update(dict.fromkeys(pair.masks))
    own, index = {os.path.realpath(image): image for image in masks}, PathIndex(masks)
    inputs = PathIndex(Path(os.path.abspath(image)) for image in names)
    pairs = []
    for image, name in names.items():
        found = [own[real]] if (real := os.path.realpath(image)) in own else None
        # The match must hold both ways, or a/1.jpg and b/1.jpg would share one annotation.
        found = found or [
            other
            for other in index.find(os.path.abspath(image))
            if inputs.find(other) == [Path(os.path.abspath(image))]
        ]
        pairs.append(Pair(name, image, tuple(mask for other in found for mask in masks[other])))
    return pairs
