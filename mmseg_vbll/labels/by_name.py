"""Read exports and corrected drafts as a model's classes, by matching the classes' names."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmseg_vbll.errors import DataError, refuse
from mmseg_vbll.io.annotations import AnnotationSet, DraftList, find_annotations
from mmseg_vbll.io.annotations.class_names import is_background, match_names
from mmseg_vbll.io.listing import Pairing
from mmseg_vbll.io.mask_values import REST, as_value
from mmseg_vbll.labels.checks import hidden_foreground, second_masks
from mmseg_vbll.labels.mask_file import MaskContent, MaskFiles
from mmseg_vbll.labels.spec import MaskEncoding, MaskSpec


def is_placeholder(name: str) -> bool:
    """Whether it is a name that `init` gives a class that nobody has named."""
    return re.fullmatch(r"class_[-\d_]+|foreground|background", name) is not None


def class_labels(
    annotations: AnnotationSet, classes: Sequence[str], export_names: Sequence[str], others: Mapping[str, int]
) -> dict[str, int]:
    """The label of each of the export's classes that has one.

    A class is known by its name in `export_names` or in `classes`. `others` has the labels of void and of unknown
    objects, by name.
    """
    tables = [{name: label for label, name in enumerate(names)} for names in (export_names, classes)]
    # A model's own drafts go by its classes, even if it was trained on an export that used those names otherwise.
    if annotations.originals and annotations.classes == list(classes):
        tables.reverse()
    labels = match_names(annotations.classes, tables, annotations.source)
    rest = [name for name in annotations.classes if name in others or name not in labels]
    return labels | match_names(rest, [others], annotations.source)


def marked_values(marked: Mapping[Any, int]) -> dict[Any, int]:
    """The entries whose keys are mask values, and not class names."""
    return {key: label for key, label in marked.items() if not isinstance(key, str)}


def _encoding_by_name(
    annotations: AnnotationSet, spec: MaskSpec, marked: Mapping[Any, int], fix: str
) -> MaskEncoding:
    """Map each of the annotations' values, through its class name, to a label."""
    classes, background, ignore_index = spec.classes, spec.background, spec.encoding.ignore_index
    marked_names = {key: label for key, label in marked.items() if isinstance(key, str)}
    labels = class_labels(annotations, classes, spec.export_names, marked_names)
    values = {as_value(key): label for key, label in marked_values(marked).items()}
    # Where the export has every class, what is left over can be none of them.
    if {*labels.values()} >= {*range(len(classes))}:
        labels = dict.fromkeys(filter(is_background, annotations.classes), ignore_index) | labels
    elif background is not None and (background_name := annotations.background):
        labels.setdefault(background_name, background)
        # Two classes that agree on the background agree on the other, if one side has no name for it.
        if len(annotations.classes) == len(classes) == 2 and labels[background_name] == background:
            (other,) = {*annotations.classes} - {background_name}
            if is_placeholder(other) or is_placeholder(classes[1 - background]):
                labels.setdefault(other, 1 - background)
    unmatched = [
        name for value, name in annotations.values.items() if name not in (None, *labels) and value not in values
    ]
    if unmatched := list(dict.fromkeys(unmatched)):
        raise DataError(
            f"{annotations.source} has {', '.join(map(repr, unmatched))}, but the model's classes are "
            f"{', '.join(map(repr, classes))}. {fix}"
        )
    named, indices = (
        {value: labels.get(name or "", ignore_index) for value, name in table.items()}
        for table in (annotations.values, annotations.indices)
    )
    return MaskEncoding(
        named | values,
        annotations.by_colour,
        ignore_index,
        void_is_stated=True,
        palette=spec.encoding.palette,
        indices=indices,
    )


def _labels_or_none(spec: MaskSpec, mask: MaskContent) -> list[int] | None:
    try:
        return spec.encoding.labels_of(mask)
    except DataError:
        return None


def _masks_in_dataset_values(
    masks: Iterable[MaskContent], named: MaskSpec, dataset: MaskSpec
) -> list[MaskContent]:
    """The masks that hold the values of the model's `dataset`, and not the export's colours or class indices."""
    encoding, void = dataset.encoding, dataset.encoding.ignore_index
    chosen, ambiguous = [], []
    has_indices = dataset_loses_classes = False
    for mask in masks:
        by_name, by_value = _labels_or_none(named, mask), _labels_or_none(dataset, mask)
        # An exact mask of a few values has no soft edges, so the dataset must list each.
        is_exact = not mask.lossy and mask.is_grey and len(mask.counts) <= 3
        if by_name and is_exact and REST not in encoding.labels and mask.counts.keys() - encoding.labels.keys():
            by_value = None
        if by_name == by_value or not (mask.is_grey or (by_name is None and encoding.by_colour)):
            continue
        if by_value is None:
            has_indices = True
        elif by_name is None or (void in by_name and void not in by_value) or by_value == [dataset.background]:
            chosen.append(mask)
        elif mask.channels == 1 and by_name != [dataset.background]:
            dataset_loses_classes |= void in by_value
            ambiguous.append(mask)
    # The other masks of the folder tell how these were saved. A blank one says nothing.
    has_values = any(len(mask.counts) > 1 for mask in chosen)
    if ambiguous and has_values == (has_indices or (dataset_loses_classes and not has_values)):
        raise DataError(
            f"{ambiguous[0].path} could hold class indices or the values of the model's own masks, which mean "
            "other classes. Save it in the drafts' colours, or give such masks in a plain folder."
        )
    return chosen + ambiguous if has_values else chosen


def _refuse_stray_masks(annotations: AnnotationSet) -> None:
    """A correction that was saved under another name must not be left out unnoticed."""
    orphans = (pair for pair in annotations.orphans if pair.image not in annotations.originals)
    stray = [Path(mask) for pair in orphans for mask in pair.masks]
    refuse(list(second_masks(annotations.pairs, stray)))
    if stray and annotations.unlabelled:
        raise DataError(
            f"{stray[0]} matches no image, and {annotations.unlabelled[0]} has no mask. Name the two alike."
        )


def spec_by_name(annotations: AnnotationSet, spec: MaskSpec, marked: Mapping[Any, int], fix: str) -> MaskSpec:
    """The spec that reads the annotations as the classes of `spec`.

    `marked` has the labels of further class names or mask values. `fix` is the advice for a name that has none.
    """
    dataset, void = spec.encoding, spec.encoding.ignore_index
    encoding = _encoding_by_name(annotations, spec, dict.fromkeys(spec.void_names, void) | dict(marked), fix)
    # Drafts are made for the upright image. labelme and Ultralytics rotate a photo before they draw on it.
    is_upright = annotations.originals or annotations.format == "answers"
    is_upright = is_upright or (not spec.orientation and annotations.format in ("labelme", "yolo"))
    named = replace(spec, encoding=encoding, orientation="upright" if is_upright else spec.orientation, by_file={})
    loses_a_class = dataset.labels.get(255, void) != void and encoding.labels.get(255) == void
    if annotations.has_shapes or not (annotations.originals or loses_a_class):
        return named
    _refuse_stray_masks(annotations)
    # Masks in the dataset's values may have been copied over those of the export.
    files = MaskFiles([*annotations.pairs, *annotations.orphans])
    labels = {**dataset.labels, **marked_values(marked)}
    soft_edges = dataset.soft_edges or (dataset.has_two_levels and any(mask.lossy for mask in files))
    by_value = replace(spec, by_file={}).with_encoding(labels=labels, soft_edges=soft_edges)
    copied = [] if spec.doubts or spec.assumed else _masks_in_dataset_values(files, named, by_value)
    by_file = {os.path.abspath(mask.path): by_value for mask in copied}
    indices = MaskEncoding({**encoding.indices, **encoding.labels}, False, void)
    rest = (mask for mask in files if os.path.abspath(mask.path) not in by_file)
    refuse(hidden_foreground(rest, indices, len(spec.classes), marked))
    return replace(named, by_file=by_file)


def drafts_among(files: Iterable[Path], root: Path) -> list[Path]:
    """The folders of drafts below `root` that hold any of these files."""
    folders = {folder for parent in {file.parent for file in files} for folder in (parent, *parent.parents)}
    return sorted(folder for folder in folders if root in folder.parents and DraftList.read(folder))


def without_drafts(pairing: Pairing, folders: Sequence[Path]) -> Pairing:
    inside = tuple(os.path.join(os.path.abspath(folder), "") for folder in folders)
    pairs = [pair for pair in pairing.pairs if not os.path.abspath(pair.image).startswith(inside)]
    unused = [file for file in pairing.unused if not os.path.abspath(file).startswith(inside)]
    return replace(pairing, pairs=pairs, unused=unused)


def join_drafts(pairing: Pairing, spec: MaskSpec, folders: Sequence[Path]) -> tuple[Pairing, MaskSpec]:
    """Add the pairs of each folder, which is read by its own encoding and joined by class name."""
    if not folders:
        return pairing, spec
    pairing, by_file = without_drafts(pairing, folders), dict(spec.by_file)
    for folder in folders:
        if not (DraftList.read(folder) and (annotations := find_annotations(folder))):
            raise DataError(f"{folder} holds no drafts. Put them there, or take it out of the dataset's `drafts`.")
        named = spec_by_name(annotations, spec, {}, "Name the classes as the drafts do, with init's --classes.")
        for pair in (pair for split in annotations.splits for pair in annotations.pairing(split).pairs):
            pairing.pairs.append(replace(pair, name=f"{folder.name}/{pair.name}"))
            by_file |= {os.path.abspath(mask): replace(named.for_file(mask), by_file={}) for mask in pair.masks}
    return pairing, replace(spec, by_file=by_file)
