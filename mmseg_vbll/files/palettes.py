"""Find palette masks whose colours disagree with their indices, by which they are read."""

from collections.abc import Iterable, Sequence

from mmseg_vbll.files.masks import MaskContent, Value, as_value, spelled

BY_COLOUR = "To read masks by colour, list each class's in FolderSegDataset's `mask_values`."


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


def reordering(mask: MaskContent, labels: Sequence[int], palette: Sequence[Sequence[int]]) -> str | None:
    """An error message, if the mask uses the dataset's class colours at the wrong indices."""
    ours = [as_value(colour) for colour in palette]
    shown = {
        label: colour
        for label, colour in zip(labels, (mask.colours or {}).values(), strict=False)
        if label < len(ours)
    }
    moved = [(label, colour) for label, colour in shown.items() if colour != ours[label]]
    if not moved or not set(shown.values()) <= set(ours):
        return None
    label, colour = moved[0]
    return f"{mask.path} shows class {label} as {spelled(colour)}, which is the colour of another. {BY_COLOUR}"
