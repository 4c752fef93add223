"""Find masks that would mislead: missing or doubled files, unlike palettes, 255 as a class, and mere strokes."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mmseg_vbll.errors import DataError, format_list
from mmseg_vbll.io.annotations.outlines import near_edges
from mmseg_vbll.io.annotations.shapes import ShapeAnnotation
from mmseg_vbll.io.listing import Pair
from mmseg_vbll.io.mask_values import Value, as_value, format_value
from mmseg_vbll.labels.mask_file import MaskContent

if TYPE_CHECKING:
    from mmseg_vbll.labels.spec import MaskEncoding

_PALETTE_FIX = (
    "Save all masks with one palette. Or read them by colour: give each class's in FolderSegDataset's "
    "`mask_values`, or as NAME=R,G,B in init's --classes."
)
# Above the first share of labelled pixels, a mask is sparse only if it avoids nearly all boundaries. Above the
# second it never is, since VOC's and others have a void line along each boundary.
_MUCH_LABELLED, MOSTLY_LABELLED = 0.4, 0.75
# A tool that turns a draft into polygons changes up to this share of its objects, along their edges.
_RETRACED = 0.05


def only_mask(pair: Pair) -> Path | ShapeAnnotation:
    if len(pair.masks) != 1:
        problem = f"several masks: {', '.join(map(str, pair.masks))}" if pair.masks else "no mask"
        raise DataError(f"{pair.image} has {problem}. Give it one of the same name, or remove it.")
    return pair.masks[0]


def shared_masks(pairs: Iterable[Pair]) -> list[str]:
    """A problem for each mask file that several images would take."""
    images = defaultdict(set)
    for pair in pairs:
        for mask in pair.masks:
            if isinstance(mask, Path):
                images[mask].add(pair.image)
    return [
        f"{mask} would serve several images: {format_list(sorted(sharers))}. Rename or remove all but one."
        for mask, sharers in images.items()
        if len(sharers) > 1
    ]


def second_masks(pairs: Iterable[Pair], unused: Iterable[Path]) -> Iterator[str]:
    """An unused file such as a_1.png or `a copy.png` may hold objects or corrections that a.png lacks."""
    used = {mask.with_suffix(""): mask for pair in pairs for mask in pair.masks if isinstance(mask, Path)}
    for file in unused:
        # Any other ending is another kind of mask, such as _edge, or that of an image which was removed.
        stem = re.sub(r"(_\d| ?\(\d+\)|[ _-]+(copy|edited|corrected|fixed|new|v\d+))$", "", file.stem, flags=re.I)
        if stem != file.stem and (mask := used.get(file.with_name(stem))):
            yield f"{file} may be a second mask beside {mask}, and would be left out. Merge the two, or remove it."


def palette_clash(masks: Iterable[MaskContent]) -> tuple[MaskContent, MaskContent] | None:
    """Find two masks that show one index in different colours, as happens after PNG optimisation."""
    masks = list(masks)
    # Beside plain grey files, a grey palette must show each index as that grey.
    greys = {value: mask for mask in masks if mask.colours is None for value in mask.counts}
    first: dict[Value, tuple[Value, MaskContent]] = {}
    for mask in masks:
        colours = mask.colours or {}
        for index, colour in colours.items():
            earlier_colour, earlier = first.setdefault(index, (colour, mask))
            if earlier_colour != colour:
                return earlier, mask
            if colour != index and colour in greys and all(isinstance(other, int) for other in colours.values()):
                return greys[colour], mask
    return None


def palette_problems(masks: Iterable[MaskContent]) -> list[str]:
    if not (clash := palette_clash(masks)):
        return []
    return [
        f"{clash[0].path} and {clash[1].path} have unlike palettes, so an index may be two classes. {_PALETTE_FIX}"
    ]


def check_palette_order(mask: MaskContent, labels: Sequence[int], palette: Sequence[Sequence[int]]) -> None:
    """Refuse a mask that uses the dataset's class colours at the wrong indices."""
    if not mask.colours:
        return
    class_colours = [as_value(colour) for colour in palette]
    shown = {
        label: colour
        for label, colour in zip(labels, mask.colours.values(), strict=False)
        if label < len(class_colours)
    }
    moved = [(label, colour) for label, colour in shown.items() if colour != class_colours[label]]
    if moved and set(shown.values()) <= set(class_colours):
        label, colour = moved[0]
        raise DataError(
            f"{mask.path} shows class {label} as {format_value(colour)}, the colour of another. {_PALETTE_FIX}"
        )


def hidden_foreground(
    masks: Iterable[MaskContent], encoding: "MaskEncoding", classes: int, stated: Collection[object] = ()
) -> list[str]:
    """A problem if masks of 0 and 255 would be read as one class and void. `stated` values are surely void."""
    tops = {top for top in (255, 65535) if encoding.labels.get(top) == encoding.ignore_index} - {*stated}
    suspect = None
    for mask in masks if tops else ():
        present_tops, others = (tops & {*mask.counts}) - {mask.no_data}, mask.counts.keys() - {0, *tops}
        if not mask.is_grey:
            continue
        # With two classes, some masks may hold 1 and others 255. Only one with both shows that those differ.
        if others and (present_tops or classes > 2 or encoding.void_is_stated):
            return []
        if present_tops and not others:
            suspect = suspect or (mask.path, max(present_tops))
    if suspect is None:
        return []
    path, top = suspect
    return [
        f"{path} holds no label but 0 and {top}, and {top} is read as void. If it marks a class, save the masks "
        f"with that class's value, or list it in the dataset's `mask_values`. If it is void, say so with "
        f"--void {top}, or in the dataset's `void_values`."
    ]


def is_sparse(mask: np.ndarray, void: int) -> bool:
    """Whether much of an H×W mask is void, and its labels stop short of the boundaries between classes.

    Boundaries are where a model errs. A whole mask beside a region with no data still has them.
    """
    labelled, at_void, between_classes = mask != void, 0, 0
    if (share := labelled.mean()) >= MOSTLY_LABELLED:
        return False
    for labels, known in ((mask, labelled), (mask.T, labelled.T)):
        at_void += int(np.count_nonzero(known[1:] != known[:-1]))
        between_classes += int(np.count_nonzero((labels[1:] != labels[:-1]) & known[1:] & known[:-1]))
    if share < _MUCH_LABELLED:
        return at_void > between_classes
    return at_void > 10 * between_classes and bool(np.ptp(mask[labelled]))


def is_retraced(labels: np.ndarray, truth: np.ndarray, known: np.ndarray, background: int | None) -> bool:
    """Whether `truth` differs from the draft `labels` only slightly, and only along their edges."""
    changed, allowed = known & (labels != truth), _RETRACED * np.count_nonzero(labels != background)
    return bool(changed.sum() <= allowed and near_edges(labels)[changed].all())
