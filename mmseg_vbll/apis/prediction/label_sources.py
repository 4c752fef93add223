"""What `--labels` names, a folder of masks or an export, and what its values mean to a model."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmseg_vbll.apis.prediction.label_format import LabelFormat
from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.files.annotations import find_export
from mmseg_vbll.files.annotations.class_files import parse_value
from mmseg_vbll.files.annotations.export import Export
from mmseg_vbll.files.annotations.matching import class_labels, encoding_by_name, pair_with_export
from mmseg_vbll.files.annotations.names import is_background, name_key
from mmseg_vbll.files.listing import Pair, PathIndex, pair_by_path_ending
from mmseg_vbll.files.masks import MaskEncoding, Value, as_value, read_mask

_FIX = (
    "Rename the classes in the config to match. Or name those that the model lacks with --unknown, to score them "
    "as unknown objects, or with --void, to leave them out."
)


@dataclass(frozen=True)
class LabelSource:
    """With `anomalies`, the labels are 0 for known and 1 for unknown, and say nothing of classes.

    With `upright`, they lie on the upright image whatever the model's own masks do, as drafts do.
    """

    pairs: list[Pair]
    encoding: MaskEncoding
    anomalies: bool = False
    upright: bool = False


def export_at(path: Path) -> Export | None:
    """The export that `--labels` names, or None for a folder of masks."""
    export = find_export(path)
    if not (export or path.is_dir()):
        raise DataError(f"{path} is not a folder, nor COCO's JSON or YOLO's YAML. Give --labels one of those.")
    if export and export.has_shapes and path.is_dir():
        # As in `init`, masks come before the shapes that they were made from.
        labelled = PathIndex(pair.image for pair in export.pairs)
        in_mask_folders = (
            f for f in export.unlabelled if re.search("mask|label|ann|gt", os.path.relpath(f.parent, path), re.I)
        )
        if any(labelled.find(file.stem.removesuffix("_mask")) for file in in_mask_folders):
            return None
    return export


def _marked(flag: str, given: Sequence[object], label: int, export: Export | None) -> dict[Any, int]:
    """Parse the names or values of --unknown or --void."""
    names, marked = {name_key(name): name for name in (export.classes if export else ())}, {}
    for text in map(str, given):
        value = None if export and export.has_shapes else parse_value(text)
        if name_key(text) not in names and (value is None or isinstance(value, str)):
            choices = f"one of {', '.join(names.values())}" if names else "a number, or a colour as R,G,B"
            raise ConfigError(f"{flag} {text} is not understood. Give {choices}.")
        marked[names.get(name_key(text)) or as_value(value)] = label
    return marked


def _by_name(export: Export, expected: LabelFormat, marked: Mapping[Any, int]) -> MaskEncoding | None:
    """Returns None if the config's own mask values are to be used."""
    masks, classes = expected.masks, expected.classes
    void = masks.encoding.ignore_index
    try:
        others = dict.fromkeys(masks.void_names, void) | dict(marked)
        return encoding_by_name(export, classes, masks.export_names, others, void, _FIX)
    except DataError:
        if export.has_shapes or masks.export_names or any(isinstance(key, str) for key in marked):
            raise
        # The model may have been trained on these very masks, by value and under other names.
        labels, own = class_labels(export, classes, (), {}), masks.encoding.labels
        if any(own.get(value, labels[n]) != labels[n] for value, n in export.values.items() if n and n in labels):
            raise
    print(f"Warning: {export.source} has other names than the model, so masks are read by value.", file=sys.stderr)
    return None


def _values_in(pairs: Sequence[Pair], by_colour: bool) -> set[Value]:
    found: set[Value] = set()
    for mask in (mask for pair in pairs for mask in pair.masks):
        # A broken mask is reported when its image's turn comes.
        with suppress(DataError):
            content = read_mask(Path(mask)).content
            found |= {*(content.colours.values() if by_colour and content.colours else content.counts)}
    return found


def _anomaly_encoding(
    pairs: Sequence[Pair], export: Export | None, marked: Mapping[Any, int], usual: MaskEncoding
) -> MaskEncoding | None:
    """For labels that hold only 0, or the background, beside unknown objects and void."""
    by_colour, void = any(isinstance(key, tuple) for key in marked), usual.ignore_index
    own = {key: void if label == void else 1 for key, label in marked.items()}
    if export and export.classes:
        values = {v: void if name is None else own.get(name, own.get(v, 0)) for v, name in export.values.items()}
        known = all(is_background(export.values[v] or "") for v, label in values.items() if label == 0)
        extra = {key: label for key, label in own.items() if not isinstance(key, str)}
        return MaskEncoding(values | extra, export.by_colour, void, True) if known else None
    # For a model of masks of 0 and 255, 255 is a class.
    ignored = {value: void for value in (255, *usual.labels) if usual.labels.get(value, void) == void}
    labels = ignored | {0: 0} | own
    return MaskEncoding(labels, by_colour, void, True) if _values_in(pairs, by_colour) <= labels.keys() else None


def find_labels(
    path: Path,
    names: Mapping[Path, str],
    expected: LabelFormat,
    unknown: Sequence[object],
    void: Sequence[object],
) -> LabelSource:
    """Pair the images with their labels. `unknown` and `void` are the flags' class names or mask values."""
    export, masks, count = export_at(path), expected.masks, len(expected.classes)
    if export:
        pairs = pair_with_export(names, export)
    else:
        pairs = pair_by_path_ending(names, path, *masks.endings, expected.naming.as_mask)
    if not any(pair.masks for pair in pairs):
        raise DataError(f"No file in {path} is named like an input. Give each mask its image's name.")

    ignored, unknown = masks.encoding.ignore_index, unknown or [1] * masks.anomalies
    marked = _marked("--void", void, ignored, export)
    marked |= _marked("--unknown", unknown, count + (count == ignored), export)
    if unknown and (encoding := _anomaly_encoding(pairs, export, marked, masks.encoding)):
        print("The labels mark only unknown objects, so classes are not scored.", file=sys.stderr)
        return LabelSource(pairs, encoding, anomalies=True)
    if not (export and export.classes and (encoding := _by_name(export, expected, marked))):
        for change in expected.changes:
            print(f"Warning: {change}", file=sys.stderr)
        encoding = replace(masks.encoding, labels={**masks.encoding.labels, **marked})
    jpeg = any(Path(mask).suffix.lower() in (".jpg", ".jpeg") for pair in pairs for mask in pair.masks)
    if jpeg and encoding.has_two_levels and not encoding.soft_edges:
        print("The masks are JPEG, so they are thresholded halfway between their two values.", file=sys.stderr)
        encoding = replace(encoding, soft_edges=True)
    upright = bool(export and export.originals)
    return LabelSource(pairs, replace(encoding, palette=expected.palette), upright=upright)
