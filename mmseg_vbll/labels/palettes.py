"""Find palette masks whose colours disagree with their indices, by which they are read."""

from collections.abc import Iterable, Sequence

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.masks import Value, as_value, spelled
from mmseg_vbll.labels.mask_file import MaskContent

_FIX = (
    "Save all masks with one palette. Or read them by colour: give each class's in FolderSegDataset's "
    "`mask_values`, or as NAME=R,G,B in init's --classes."
)


def palette_clash(masks: Iterable[MaskContent]) -> tuple[MaskContent, MaskContent] | None:
    """Find two masks that show one index in different colours, as happens after PNG optimisation."""
    masks = list(masks)
    # Beside plain grey files, a grey palette must show each index as that grey.
    greys = {value: mask for mask in masks if mask.colours is None for value in mask.counts}
    first: dict[Value, tuple[Value, MaskContent]] = {}
    for mask in masks:
        for index, colour in (mask.colours or {}).items():
            earlier_colour, earlier = first.setdefault(index, (colour, mask))
            if earlier_colour != colour:
                return earlier, mask
            if (
                colour != index
                and colour in greys
                and all(isinstance(c, int) for c in (mask.colours or {}).values())
            ):
                return greys[colour], mask
    return None


def palette_problems(masks: Iterable[MaskContent]) -> list[str]:
    if not (clash := palette_clash(masks)):
        return []
    return [f"{clash[0].path} and {clash[1].path} have unlike palettes, so an index may be two classes. {_FIX}"]


def check_palette_order(mask: MaskContent, labels: Sequence[int], palette: Sequence[Sequence[int]]) -> None:
    """Refuse a mask that uses the dataset's class colours at the wrong indices."""
    if not mask.colours:
        return
    ours = [as_value(colour) for colour in palette]
    shown = {
        label: colour for label, colour in zip(labels, mask.colours.values(), strict=False) if label < len(ours)
    }
    moved = [(label, colour) for label, colour in shown.items() if colour != ours[label]]
    if moved and set(shown.values()) <= set(ours):
        label, colour = moved[0]
        raise DataError(f"{mask.path} shows class {label} as {spelled(colour)}, the colour of another. {_FIX}")
