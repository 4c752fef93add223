"""Scan the images and masks of one folder or export, and settle what its masks mean."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np

from mmseg_vbll.apis.initialisation.classes import ClassFlags, MaskClasses, find_classes
from mmseg_vbll.apis.initialisation.exports import Classes, ExportLayout, Layout, export_classes
from mmseg_vbll.apis.initialisation.options import InitOptions
from mmseg_vbll.apis.initialisation.splitting import check_no_test_folder
from mmseg_vbll.datasets.scan import PairStats, scan_pairs
from mmseg_vbll.errors import DataError, refuse
from mmseg_vbll.io.annotations.annotation_set import split_of
from mmseg_vbll.io.annotations.class_names import BACKGROUND, first_bad_name
from mmseg_vbll.io.listing import Pair, Pairing
from mmseg_vbll.io.mask_values import format_value
from mmseg_vbll.labels import MaskEncoding, MaskSpec
from mmseg_vbll.labels.by_name import join_drafts, without_drafts
from mmseg_vbll.labels.checks import hidden_foreground
from mmseg_vbll.labels.mask_file import MaskContent

#: Reads masks before their classes are known.
ANY_VALUES = MaskSpec([], MaskEncoding({}, False, 255, soft_edges=True))
# Strokes cover less than this share of a mask, and are thinner than this many pixels.
_STROKE_SHARE, _STROKE_WIDTH = 0.05, 13


@dataclass
class SplitFiles:
    """All the pairs of 'train', 'val' or 'test'. `drafts` are the folders of drafts among them."""

    pairing: Pairing
    scanned: list[PairStats]
    drafts: Sequence[str] = ()


Splits = dict[str, SplitFiles]


def scan(pairs: Sequence[Pair], spec: MaskSpec, title: str, options: InitOptions) -> list[PairStats]:
    # Without --value-range, the format is still to be chosen from these images.
    check_format = options.value_range is not None
    return scan_pairs(pairs, spec, options.image_format, f"Reading {title}", check_format)


def _read_splits(layout: Layout, drafts: Sequence[Path], spec: MaskSpec, options: InitOptions) -> Splits:
    """Pair and scan each split's files, apart from the drafts."""
    pairings = {name: without_drafts(layout.pairing(name), drafts) for name in layout.splits}
    refuse([f"The {name} split of {options.data} has no images." for name in pairings if not pairings[name].pairs])
    if layout.may_hide_test_set:
        check_no_test_folder(Path(os.path.abspath(layout.root)), pairings["train"], options.train_on)
    return {
        name: SplitFiles(pairing, scan(pairing.pairs, spec, name, options)) for name, pairing in pairings.items()
    }


def usable(splits: Splits, skip_bad: bool) -> list[PairStats]:
    """Return the pairs with no problem. Refuses the others, unless skipping is allowed and empties no split."""
    problems = [problem for split in splits.values() for stats in split.scanned for problem in stats.problems]
    if any(all(stats.problems for stats in split.scanned) for split in splits.values()):
        refuse(problems)
    if not skip_bad:
        refuse(problems, "To leave these images out, add --skip-bad to `init`.")
    return [stats for split in splits.values() for stats in split.scanned if not stats.problems]


def _note_unknown_values(spec: MaskSpec, scanned: Sequence[PairStats]) -> None:
    """Add a problem to each pair whose mask has a value of no class."""
    for stats in scanned:
        if not stats.problems:
            try:
                stats.count_labels(spec)
            except DataError as error:
                stats.problems.append(str(error))


def _can_read(classes: MaskClasses, masks: Sequence[MaskContent]) -> bool:
    """Whether the masks hold just the values of these classes, and mean the same by 255."""
    encoding = replace(classes.spec(None).encoding, soft_edges=False)
    try:
        for mask in masks:
            encoding.labels_of(mask)
    except DataError:
        return False
    return not hidden_foreground(masks, encoding, len(classes.names))


def _check_zero_is_a_class(classes: MaskClasses, scanned: Sequence[PairStats], where: object) -> None:
    """ilastik, napari and paint programs leave 0 around strokes, where it means no label."""
    if len(classes.values) < 3 or classes.values[0] != 0:
        return
    spec, square = classes.spec("upright"), np.ones((_STROKE_WIDTH,) * 2, np.uint8)
    counts = [stats.count_labels(spec) for stats in scanned]
    if any(count[0] < (1 - _STROKE_SHARE) * count.total() for count in counts):
        return
    if not any(cv2.erode((stats.read_labels(spec) != 0).view(np.uint8), square).any() for stats in scanned[:8]):
        zero = "0,0,0" if classes.by_colour else format_value(0)
        raise DataError(
            f"The masks in {where} hold only thin marks on {zero}. If those are strokes, and {zero} means no "
            f"label, add --void {zero}. If {zero} is the background, add --void none."
        )


def _by_value(layout: Layout, splits: Splits, flags: ClassFlags, known: Sequence[MaskClasses]) -> MaskClasses:
    scanned = usable(splits, skip_bad=True)
    masks = [stats.mask for stats in scanned if stats.mask]
    if earlier := next((classes for classes in known if _can_read(classes, masks)), None):
        return earlier
    classes = find_classes(masks, flags, str(layout.root), layout.resembles)
    # JPEG masks show their values only now.
    if earlier := next((own for own in known if {*own.values} == {*classes.values} and not classes.void), None):
        return replace(earlier, void=[], soft_edges=classes.soft_edges)
    if not flags.names and flags.void is None and not classes.remark:
        _check_zero_is_a_class(classes, scanned, layout.root)
    return classes


def read_classes(
    layout: Layout, drafts: Sequence[Path], options: InitOptions, known: Sequence[MaskClasses], alone: bool
) -> tuple[Classes, Splits]:
    """Scan the splits, and take the classes from the export's names or else from the masks' values.

    Masks with the values of one of the `known` sets of classes get that one. A source that is not used `alone`
    may have a single class.
    """
    classes: Classes
    if isinstance(layout, ExportLayout) and (by_name := export_classes(layout.annotations, options, alone)):
        classes = by_name
        splits = _read_splits(layout, drafts, classes.spec(options.mask_orientation), options)
        values = {value for stats in usable(splits, True) if stats.mask for value in stats.mask.counts}
        if layout.undrawn == "void" and 0 not in values and BACKGROUND in by_name.export_names:
            # Nobody has drawn a background, so there is no such class.
            options = replace(options, void=[*(options.void or ()), BACKGROUND], classes=None)
            classes = export_classes(layout.annotations, options, alone) or classes
    else:
        # Mistyped flags are refused before the long read.
        flags = ClassFlags.parse(options)
        splits = _read_splits(layout, drafts, replace(ANY_VALUES, orientation=options.mask_orientation), options)
        classes = _by_value(layout, splits, flags, known)
    if (bad := first_bad_name(classes.names)) is not None:
        raise DataError(
            f"{options.data} has the class {bad!r}, which is empty, repeated or unprintable. Rename it."
        )
    _note_unknown_values(classes.spec(options.mask_orientation), usable(splits, skip_bad=True))
    return classes, splits


def add_drafts(
    splits: Splits, drafts: Sequence[Path], root: Path, spec: MaskSpec, options: InitOptions
) -> MaskSpec:
    """Join each folder of drafts to the split that it lies in, or to 'train'. Returns a spec for them too."""
    folders: dict[str, list[Path]] = {name: [] for name in splits}
    for folder in drafts:
        folders.get(split_of(os.path.relpath(folder.parent, root)), folders["train"]).append(folder)
    for name, split in splits.items():
        split.pairing, spec = join_drafts(split.pairing, spec, folders[name])
        added = scan(split.pairing.pairs[len(split.scanned) :], spec, "drafts", options)
        _note_unknown_values(spec, added)
        split.scanned += added
        split.drafts = [os.path.relpath(folder, root) for folder in folders[name]]
    return spec
