"""Choose the images of the contact sheet, and draw it."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import cv2
import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mmseg_vbll.datasets.checks import count_labels
from mmseg_vbll.datasets.survey import PairStats
from mmseg_vbll.io.decoding import decode
from mmseg_vbll.io.image_format import ImageFormat
from mmseg_vbll.io.listing import Pair
from mmseg_vbll.labels import MaskSpec

_EXAMPLES = 6


def _choose(spec: MaskSpec, findings: Sequence[PairStats]) -> list[Pair]:
    """First images that between them show every class, and then evenly spaced ones."""
    labels = {index: set(count_labels(spec, finding)) for index, finding in enumerate(findings)}
    unseen = {label for own in labels.values() for label in own}
    chosen: list[int] = []
    while unseen and len(chosen) < _EXAMPLES:
        chosen.append(max(labels, key=lambda index: len(labels[index] & unseen)))
        unseen -= labels[chosen[-1]]
    chosen += [len(findings) * place // _EXAMPLES for place in reversed(range(_EXAMPLES))]
    return [findings[index].pair for index in list(dict.fromkeys(chosen))[:_EXAMPLES]]


def draw_examples(spec: MaskSpec, image_format: ImageFormat, findings: Sequence[PairStats]) -> Image.Image:
    def example(pair: Pair) -> tuple[str, np.ndarray, np.ndarray]:
        file = decode(pair.image)
        raster = image_format.read(file, pair.image)
        labels = spec.read(pair.image, pair.masks[0], file.values.shape[:2], file.orientation, raster.valid)
        return pair.name, image_format.picture(raster), labels

    return contact_sheet(map(example, _choose(spec, findings)), spec.classes, spec.encoding.palette)


_TILE, _GAP, _LINE, _COLUMNS, _LEGEND_COLUMNS = 320, 8, 22, 2, 5
_OPACITY = 0.6


def _tiles(picture: np.ndarray, labels: np.ndarray, palette: np.ndarray) -> np.ndarray:
    """The picture, and beside it the same under its mask. Void is hatched."""
    height, width = (max(round(side * _TILE / max(labels.shape)), 1) for side in labels.shape)
    picture = cv2.resize(picture, (width, height), interpolation=cv2.INTER_AREA)
    labels = cv2.resize(labels, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
    colours = palette.take(labels.astype(int), axis=0, mode="clip")
    rows, columns = np.nonzero(labels >= len(palette))
    colours[rows, columns] = 255 * ((rows + columns) // 4 % 2)[:, None]
    return cv2.hconcat([picture, cv2.addWeighted(colours, _OPACITY, picture, 1 - _OPACITY, 0)])


def contact_sheet(
    examples: Iterable[tuple[str, np.ndarray, np.ndarray]],
    classes: Sequence[str],
    palette: Sequence[Sequence[int]],
) -> Image.Image:
    """Each example is a caption, an H×W×3 picture and H×W labels."""
    shrunk = [
        (caption, _tiles(picture, labels, np.array(palette, np.uint8))) for caption, picture, labels in examples
    ]
    width, height = 2 * _TILE + _GAP, max(len(tile) for _, tile in shrunk) + _LINE + _GAP
    top = -(-len(shrunk) // _COLUMNS) * height + _GAP
    size = _COLUMNS * width + _GAP, top + -(-len(classes) // _LEGEND_COLUMNS) * _LINE + _GAP
    sheet = Image.new("RGB", size, "white")
    pen = ImageDraw.Draw(sheet)
    font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), 14)
    for index, (caption, tile) in enumerate(shrunk):
        x, y = _GAP + index % _COLUMNS * width, _GAP + index // _COLUMNS * height
        pen.text((x, y), caption[:70].encode(errors="replace").decode(), "black", font)
        sheet.paste(Image.fromarray(tile), (x, y + _LINE))
    for index, (name, colour) in enumerate(zip(classes, palette, strict=True)):
        x, y = _GAP + index % _LEGEND_COLUMNS * size[0] // _LEGEND_COLUMNS, top + index // _LEGEND_COLUMNS * _LINE
        pen.rectangle((x, y, x + 16, y + 16), tuple(colour), "grey")
        pen.text((x + 22, y), name[:30], "black", font)
    return sheet
