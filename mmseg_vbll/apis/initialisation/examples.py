"""Choose the images of the contact sheet, and draw it."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from mmseg_vbll.datasets.checks import count_labels
from mmseg_vbll.datasets.survey import Finding
from mmseg_vbll.files.decoding import decode
from mmseg_vbll.files.image_format import ImageFormat
from mmseg_vbll.files.listing import Pair
from mmseg_vbll.labels import MaskSpec
from mmseg_vbll.visualization.contact_sheet import contact_sheet

_EXAMPLES = 6


def _choose(spec: MaskSpec, findings: Sequence[Finding]) -> list[Pair]:
    """First images that between them show every class, and then evenly spaced ones."""
    labels = {index: set(count_labels(spec, finding)) for index, finding in enumerate(findings)}
    unseen = {label for own in labels.values() for label in own}
    chosen: list[int] = []
    while unseen and len(chosen) < _EXAMPLES:
        chosen.append(max(labels, key=lambda index: len(labels[index] & unseen)))
        unseen -= labels[chosen[-1]]
    chosen += [len(findings) * place // _EXAMPLES for place in reversed(range(_EXAMPLES))]
    return [findings[index].pair for index in list(dict.fromkeys(chosen))[:_EXAMPLES]]


def draw_examples(spec: MaskSpec, image_format: ImageFormat, findings: Sequence[Finding]) -> Image.Image:
    def example(pair: Pair) -> tuple[str, np.ndarray, np.ndarray]:
        file = decode(pair.image)
        raster = image_format.read(file, pair.image)
        labels = spec.read(pair.image, pair.masks[0], file.values.shape[:2], file.orientation, raster.valid)
        return pair.name, image_format.picture(raster), labels

    return contact_sheet(map(example, _choose(spec, findings)), spec.classes, spec.encoding.palette)
