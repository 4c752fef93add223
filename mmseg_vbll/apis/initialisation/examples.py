"""Choose the images of the contact sheet, and write it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mmseg_vbll.datasets.checks import Split
from mmseg_vbll.datasets.survey import Finding
from mmseg_vbll.datasets.transforms import void_no_data
from mmseg_vbll.files.atomic import atomic_write
from mmseg_vbll.files.decoding import decode
from mmseg_vbll.files.listing import Pair
from mmseg_vbll.files.pairs import read_mask_of
from mmseg_vbll.visualization.contact_sheet import contact_sheet

_EXAMPLES = 6


def _choose(split: Split, findings: Sequence[Finding]) -> list[Pair]:
    """First images that between them show every class, and then evenly spaced ones."""
    labels = {index: set(split.labels_of(finding.mask)) for index, finding in enumerate(findings) if finding.mask}
    unseen = {label for own in labels.values() for label in own}
    chosen: list[int] = []
    while unseen and len(chosen) < _EXAMPLES:
        chosen.append(max(labels, key=lambda index: len(labels[index] & unseen)))
        unseen -= labels[chosen[-1]]
    chosen += [len(findings) * place // _EXAMPLES for place in reversed(range(_EXAMPLES))]
    return [findings[index].pair for index in list(dict.fromkeys(chosen))[:_EXAMPLES]]


def _example(split: Split, pair: Pair) -> tuple[str, np.ndarray, np.ndarray]:
    assert split.encoding is not None
    file = decode(pair.image)
    raster = split.image_format.read(file, pair.image)
    mask = read_mask_of(
        pair.image, pair.masks[0], file.values.shape[:2], file.orientation, split.orientation, raster.valid
    )
    labels = void_no_data(split.encoding.apply(mask), raster.valid, split.encoding.ignore_index)
    return pair.name, split.image_format.picture(raster), labels


def write_contact_sheet(path: Path, split: Split, findings: Sequence[Finding]) -> None:
    sheet = contact_sheet(
        (_example(split, pair) for pair in _choose(split, findings)), split.classes, split.palette
    )
    with atomic_write(path) as file:
        sheet.save(file, "JPEG", quality=90, subsampling=0)
