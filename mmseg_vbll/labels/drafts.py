"""Read an export by its class names, and join folders of corrected drafts with other data."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.annotations import find_export
from mmseg_vbll.io.annotations.draft_list import DraftList
from mmseg_vbll.io.annotations.export import AnnotationSet
from mmseg_vbll.io.listing import Pairing
from mmseg_vbll.io.masks import REST
from mmseg_vbll.labels.encoding import MaskEncoding
from mmseg_vbll.labels.mask_file import MaskContent, MaskFiles
from mmseg_vbll.labels.matching import encoding_by_name
from mmseg_vbll.labels.problems import refuse
from mmseg_vbll.labels.reader import second_masks
from mmseg_vbll.labels.spec import MaskSpec
from mmseg_vbll.labels.void import hidden_foreground


def _labels_or_none(spec: MaskSpec, mask: MaskContent) -> list[int] | None:
    try:
        return spec.encoding.labels_of(mask)
    except DataError:
        return None


def _in_own_values(masks: Iterable[MaskContent], named: MaskSpec, own: MaskSpec) -> list[MaskContent]:
    """The masks that hold the values of the model's dataset, and not the export's colours or class indices."""
    void, chosen, open_to_both = own.encoding.ignore_index, [], []
    has_indices = own_loses_classes = False
    for mask in masks:
        by_name, by_value = _labels_or_none(named, mask), _labels_or_none(own, mask)
        # An exact mask of a few values has no soft edges, so the dataset must list each.
        if (
            by_name
            and not mask.lossy
            and mask.is_grey
            and len(mask.counts) <= 3
            and REST not in own.encoding.labels
        ):
            by_value = by_value if mask.counts.keys() <= own.encoding.labels.keys() else None
        if by_name == by_value or not (mask.is_grey or (by_name is None and own.encoding.by_colour)):
            continue
        if by_name is None or by_value is None:
            has_indices |= by_value is None
            chosen += [mask] * (by_name is None)
        elif (void in by_name and void not in by_value) or by_value == [own.background]:
            chosen.append(mask)
        elif mask.channels == 1 and by_name != [own.background]:
            own_loses_classes |= void in by_value
            open_to_both.append(mask)
    # The other masks of the folder tell how these were saved. A blank one says nothing.
    has_values = any(len(mask.counts) > 1 for mask in chosen)
    if open_to_both and has_values == (has_indices or (own_loses_classes and not has_values)):
        raise DataError(
            f"{open_to_both[0].path} could hold class indices or the values of the model's own masks, which mean "
            "other classes. Save it in the drafts' colours, or give such masks in a plain folder."
        )
    return chosen + open_to_both * has_values


def export_spec(export: AnnotationSet, spec: MaskSpec, marked: Mapping[Any, int], fix: str) -> MaskSpec:
    """Read the export as the classes of `spec`. `marked` has the labels of further class names or mask values."""
    own, void = spec.encoding, spec.encoding.ignore_index
    others = dict.fromkeys(spec.void_names, void) | dict(marked)
    encoding = encoding_by_name(export, spec.classes, spec.export_names, others, void, fix, spec.background)
    # Drafts are made for the upright image. labelme and Ultralytics turn a photo before they draw on it.
    orientation = spec.orientation or ("upright" if export.format in ("labelme", "yolo") else None)
    orientation = "upright" if export.originals else orientation
    named = replace(spec, encoding=replace(encoding, palette=own.palette), orientation=orientation, by_file={})
    loses_a_class = own.labels.get(255, void) != void and encoding.labels.get(255) == void
    if export.has_shapes or not (export.originals or loses_a_class):
        return named
    stray = [Path(mask) for pair in export.orphans if pair.image not in export.originals for mask in pair.masks]
    refuse([*second_masks(export.pairs, stray)])
    if stray and export.unlabelled:
        raise DataError(
            f"{stray[0]} matches no image, and {export.unlabelled[0]} has no mask. Name the two alike."
        )
    # Masks from elsewhere may have been copied over the export's own.
    files = MaskFiles([*export.pairs, *export.orphans])
    labels = {**own.labels, **{key: label for key, label in marked.items() if not isinstance(key, str)}}
    soft_edges = own.soft_edges or (own.has_two_levels and any(mask.lossy for mask in files))
    by_value = replace(spec, by_file={}).with_encoding(labels=labels, soft_edges=soft_edges)
    copied = [] if spec.doubts or spec.assumed else _in_own_values(files, named, by_value)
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
        if not (DraftList.read(folder) and (export := find_export(folder))):
            raise DataError(f"{folder} holds no drafts. Put them there, or take it out of the dataset's `drafts`.")
        named = export_spec(export, spec, {}, "Name the classes as the drafts do, with init's --classes.")
        for pair in (pair for split in export.splits for pair in export.pairing(split).pairs):
            pairing.pairs.append(replace(pair, name=f"{folder.name}/{pair.name}"))
            by_file |= {os.path.abspath(mask): replace(named.for_file(mask), by_file={}) for mask in pair.masks}
    return pairing, replace(spec, by_file=by_file)
