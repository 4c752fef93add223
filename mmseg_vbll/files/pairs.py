"""Read the mask that goes with an image, from a mask file or from shapes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mmseg_vbll.errors import DataError
from mmseg_vbll.files.annotations.drawing import Drawing
from mmseg_vbll.files.decoded import upright
from mmseg_vbll.files.listing import Pair
from mmseg_vbll.files.masks import Mask, MaskContent, check_same_size, count_values, read_mask


def only_mask(pair: Pair) -> Path | Drawing:
    if len(pair.masks) != 1:
        found = f"several masks: {', '.join(map(str, pair.masks))}" if pair.masks else "no mask"
        raise DataError(f"{pair.image} has {found}. Give it one of the same name, or remove it.")
    return pair.masks[0]


def _where_valid(mask: Mask, valid: np.ndarray | None) -> Mask:
    """Forget what the mask holds where its image has no data. Those pixels get one of the remaining values."""
    if valid is None:
        return mask
    present, counts = count_values(mask.codes[valid])
    known = list(mask.content.counts)
    values = [known[index] for index in np.searchsorted(mask.present, present)]
    colours = mask.content.colours and {value: mask.content.colours[value] for value in values}
    content = replace(mask.content, counts=dict(zip(values, counts.tolist(), strict=True)), colours=colours)
    codes = np.where(valid, mask.codes, present[0]) if values else np.zeros(valid.shape, np.uint8)
    return Mask(content, codes, present)


def read_mask_of(
    image: object,
    source: str | Path | Drawing,
    size: Sequence[int],
    turn: int,
    orientation: str | None,
    valid: np.ndarray | None = None,
) -> Mask:
    """The mask of an image with this upright `size` and the EXIF orientation `turn`.

    `orientation` is `mask_orientation`. A lossy file is left for `MaskEncoding.labels_of` to accept or refuse.
    Only the `valid` pixels count; pass the labels through `void_no_data`.
    """
    undone = turn if orientation == "stored" else 1
    if not isinstance(source, Drawing):
        mask = read_mask(source, undone, lossy=True)
        check_same_size(mask.content, image, size, turn != 1)
        return _where_valid(mask, valid)
    # Orientations from 5 swap the axes.
    codes = upright(source.draw((size[1], size[0]) if undone > 4 else (size[0], size[1])), undone)
    present, counts = count_values(codes)
    found = dict(zip(present.tolist(), counts.tolist(), strict=True))
    return _where_valid(Mask(MaskContent(str(source), codes.shape, 1, found, None), codes, present), valid)
