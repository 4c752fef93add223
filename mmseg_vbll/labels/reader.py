"""Read the mask that goes with an image, from a mask file or from shapes."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.annotations.drawing import ShapeAnnotation
from mmseg_vbll.io.decoded import upright
from mmseg_vbll.io.listing import Pair
from mmseg_vbll.labels.mask_file import Mask, read_mask
from mmseg_vbll.labels.problems import format_list

_ORIENTATION_ADVICE = (
    "Say whether masks lie 'upright', as a viewer shows the photo, or like its pixels as 'stored', with "
    "FolderSegDataset's `mask_orientation` or init's --mask-orientation."
)


def only_mask(pair: Pair) -> Path | ShapeAnnotation:
    if len(pair.masks) != 1:
        found = f"several masks: {', '.join(map(str, pair.masks))}" if pair.masks else "no mask"
        raise DataError(f"{pair.image} has {found}. Give it one of the same name, or remove it.")
    return pair.masks[0]


def shared_masks(pairs: Iterable[Pair]) -> list[str]:
    """A problem for each mask file that several images would take."""
    images = defaultdict(set)
    for pair in pairs:
        for mask in pair.masks:
            if isinstance(mask, Path):
                images[mask].add(pair.image)
    return [
        f"{mask} would serve several images: {format_list(sorted(own))}. Rename or remove all but one."
        for mask, own in images.items()
        if len(own) > 1
    ]


def second_masks(pairs: Iterable[Pair], unused: Iterable[Path]) -> Iterator[str]:
    """An unused file such as a_1.png or `a copy.png` may hold objects or corrections that a.png lacks."""
    used = {mask.with_suffix(""): mask for pair in pairs for mask in pair.masks if isinstance(mask, Path)}
    for file in unused:
        # Any other ending is another kind of mask, such as _edge, or that of an image which was removed.
        stem = re.sub(r"(_\d| ?\(\d+\)|[ _-]+(copy|edited|corrected|fixed|new|v\d+))$", "", file.stem, flags=re.I)
        if stem != file.stem and (mask := used.get(file.with_name(stem))):
            yield f"{file} may be a second mask beside {mask}, and would be left out. Merge the two, or remove it."


def read_mask_of(
    image: object,
    source: str | Path | ShapeAnnotation | Mask,
    size: Sequence[int],
    turn: int,
    orientation: str | None,
    valid: np.ndarray | None = None,
) -> Mask:
    """The mask of an image with this upright `size`, the EXIF orientation `turn`, and data where it is `valid`.

    `orientation` is `mask_orientation`.
    """
    size, stored = tuple(size), orientation == "stored"
    if isinstance(source, ShapeAnnotation):
        # Orientations from 5 swap the axes.
        mask = Mask.of(str(source), source.draw((size[1], size[0]) if stored and turn > 4 else (size[0], size[1])))
    else:
        mask = source if isinstance(source, Mask) else read_mask(source)
    path, turned = mask.content.path, upright(mask.codes, 1 if mask.rotated else turn)
    if stored and not mask.rotated:
        mask = replace(mask, codes=turned, valid=None if mask.valid is None else upright(mask.valid, turn))
    elif orientation is None and turn != 1 and turned.shape == size and not np.array_equal(turned, mask.codes):
        raise DataError(f"{image} has an EXIF rotation, which {path} may or may not follow. {_ORIENTATION_ADVICE}")
    if (own := mask.codes.shape) != size:
        fix = _ORIENTATION_ADVICE if turn > 4 and own == size[::-1] else "Give them one size."
        raise DataError(f"{path} is {own[1]}×{own[0]}, but {image} is {size[1]}×{size[0]}. {fix}")
    return mask.within(valid)
