"""Draw a few training images with their masks, so that the user can see how they were read."""

import math
from collections.abc import Sequence
from pathlib import Path

import cv2
import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mmseg_vbll.datasets.scan import PairStats
from mmseg_vbll.io.decoding import decode
from mmseg_vbll.io.image_format import ImageFormat
from mmseg_vbll.io.listing import Pair
from mmseg_vbll.labels import ImageInfo, MaskSpec
from mmseg_vbll.labels.checks import is_sparse

_EXAMPLES, _COLUMNS, _LEGEND_COLUMNS = 6, 2, 5
# In pixels.
_TILE, _GAP, _LINE = 320, 8, 22
_OPACITY = 0.6


def _choose(spec: MaskSpec, scanned: Sequence[PairStats]) -> list[Pair]:
    """Choose images that between them show every class, and then evenly spaced ones."""
    labels = {index: set(stats.count_labels(spec)) for index, stats in enumerate(scanned)}
    unseen = set[int]().union(*labels.values())
    chosen: list[int] = []
    while unseen and len(chosen) < _EXAMPLES:
        chosen.append(max(labels, key=lambda index: len(labels[index] & unseen)))
        unseen -= labels[chosen[-1]]
    chosen += [len(scanned) * place // _EXAMPLES for place in reversed(range(_EXAMPLES))]
    return [scanned[index].pair for index in list(dict.fromkeys(chosen))[:_EXAMPLES]]


def _with_strokes(picture: np.ndarray, labels: np.ndarray, void: int, palette: np.ndarray) -> np.ndarray:
    """Draw the labels on a faded picture, widened so that a single pixel shows."""
    rows, columns = np.nonzero(labels != void)
    small: np.ndarray = np.zeros(picture.shape[:2], np.uint8)
    small[rows * len(small) // len(labels), columns * small.shape[1] // labels.shape[1]] = (
        labels[rows, columns] + 1
    )
    small = cv2.dilate(small, np.ones((5, 5), np.uint8)).astype(int)
    return np.where(small[..., None] > 0, palette[small - 1], picture // 2 + 128)


def _tiles(pair: Pair, spec: MaskSpec, image_format: ImageFormat) -> np.ndarray:
    """Return the shrunk picture, and beside it the same under its mask. Void is hatched, except around strokes."""
    file = decode(pair.image)
    raster = image_format.read(file, pair.image)
    labels = spec.read_labels(ImageInfo.of(pair.image, file, raster.valid), pair.masks[0])
    picture, palette = image_format.picture(raster), np.array(spec.encoding.palette, np.uint8)
    height, width = (max(round(side * _TILE / max(labels.shape)), 1) for side in labels.shape)
    picture = cv2.resize(picture, (width, height), interpolation=cv2.INTER_AREA)
    if is_sparse(labels, void := spec.encoding.ignore_index):
        return cv2.hconcat([picture, _with_strokes(picture, labels, void, palette)])
    labels = cv2.resize(labels, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
    colours = palette.take(labels.astype(int), axis=0, mode="clip")
    rows, columns = np.nonzero(labels >= len(palette))
    colours[rows, columns] = 255 * ((rows + columns) // 4 % 2)[:, None]
    return cv2.hconcat([picture, cv2.addWeighted(colours, _OPACITY, picture, 1 - _OPACITY, 0)])


def draw_contact_sheet(scanned: Sequence[PairStats], spec: MaskSpec, image_format: ImageFormat) -> Image.Image:
    """Draw a few of the images under their names, and below them the classes' colours."""
    classes, palette = spec.classes, spec.encoding.palette
    tiles = [(pair.name, _tiles(pair, spec, image_format)) for pair in _choose(spec, scanned)]
    width, height = 2 * _TILE + _GAP, max(len(tile) for _, tile in tiles) + _LINE + _GAP
    top = math.ceil(len(tiles) / _COLUMNS) * height + _GAP
    size = _COLUMNS * width + _GAP, top + math.ceil(len(classes) / _LEGEND_COLUMNS) * _LINE + _GAP
    sheet = Image.new("RGB", size, "white")
    pen = ImageDraw.Draw(sheet)
    font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), 14)
    for index, (caption, tile) in enumerate(tiles):
        x, y = _GAP + index % _COLUMNS * width, _GAP + index // _COLUMNS * height
        pen.text((x, y), caption[:70].encode(errors="replace").decode(), "black", font)
        sheet.paste(Image.fromarray(tile), (x, y + _LINE))
    for index, (name, colour) in enumerate(zip(classes, palette, strict=True)):
        x, y = _GAP + index % _LEGEND_COLUMNS * size[0] // _LEGEND_COLUMNS, top + index // _LEGEND_COLUMNS * _LINE
        pen.rectangle((x, y, x + 16, y + 16), tuple(colour), "grey")
        pen.text((x + 22, y), name[:30], "black", font)
    return sheet
