"""One image, its prediction and its maps side by side.

A matplotlib figure takes longer than a small network, so only the colour bars are one, and those are drawn once.
"""

import functools
import threading
from collections.abc import Mapping, Sequence

import cv2
import numpy as np
from matplotlib import colormaps, font_manager
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont

from mmseg_vbll.runs.colour_scales import Scale, map_scales
from mmseg_vbll.runs.overlays import with_outlines
from mmseg_vbll.runs.review_files import with_errors

# Pixels: a tile's longer side, the least width of its column, and the room around it.
_TILE, _LEAST_TILE, _GAP, _TITLE, _FOOT = 360, 300, 20, 45, 112
_LEGEND_CLASSES = 20
# matplotlib is not safe in threads.
_FIGURE_LOCK = threading.Lock()


def _shrink(values: np.ndarray, interpolation: int) -> np.ndarray:
    scale = _TILE / max(values.shape[:2])
    if scale >= 1:
        return values
    height, width = (max(1, round(side * scale)) for side in values.shape[:2])
    return cv2.resize(values, (width, height), interpolation=interpolation)


def tiles_of(image: np.ndarray, planes: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Shrink the image, labels and maps to a panel's tile size."""
    return dict(image=_shrink(image, cv2.INTER_AREA)) | {
        name: _shrink(values, cv2.INTER_AREA)
        if values.dtype.kind == "f"
        else _shrink(values.astype(np.uint16), cv2.INTER_NEAREST)
        for name, values in planes.items()
    }


@functools.lru_cache(maxsize=1024)
def _text(text: str, size: int) -> np.ndarray:
    """One line, black on white, in matplotlib's font."""
    font = ImageFont.truetype(font_manager.findfont(font_manager.FontProperties()), size)
    text = " ".join(text.split())
    line = Image.new("RGB", (int(font.getlength(text)) + 2, size * 5 // 4), "white")
    ImageDraw.Draw(line).text((1, 0), text, "black", font)
    return np.asarray(line)


@functools.lru_cache(maxsize=256)
def _colour_bar(scale: Scale, width: int, below: bool, above: bool) -> np.ndarray:
    figure = Figure(figsize=(width / 150, _FOOT / 150), dpi=150)
    inset, span = (15 + _GAP / 2) / width, scale.top - scale.bottom
    bar = figure.add_axes((inset, 1 - 30 / _FOOT, 1 - 2 * inset, 15 / _FOOT))
    extremes = np.array([[scale.bottom - span * below, scale.top + span * above]])
    scale.draw(extremes, figure.add_axes((0, 0, 1, 1), visible=False), bar)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()


@functools.cache
def _colour_table(name: str) -> np.ndarray:
    return colormaps[name].resampled(256)(range(256), bytes=True)[:, :3].copy()


def _heat_map(values: np.ndarray, scale: Scale, image: np.ndarray) -> np.ndarray:
    """The `image`, of the same size, shows where a value is NaN."""
    holes = np.isnan(values)
    shares = ((np.where(holes, scale.bottom, values) - scale.bottom) / (scale.top - scale.bottom)).clip(0, 1)
    codes = (255.99 * (np.sqrt(shares) if scale.spec.square_root else shares)).astype(np.uint8)
    colours = _colour_table(scale.spec.colours).take(codes, axis=0)
    return np.where(holes[..., None], image, colours) if holes.any() else colours


def _paste(panel: np.ndarray, part: np.ndarray, top: int, left: int) -> None:
    """What does not fit is cut off."""
    room = panel[top : top + part.shape[0], max(left, 0) : max(left, 0) + part.shape[1]]
    room[:] = part[: room.shape[0], : room.shape[1]]


def _legend(labels: np.ndarray, classes: Sequence[str], colours: np.ndarray, width: int) -> np.ndarray:
    """The predicted classes; the largest ones, if there are too many."""
    areas = np.bincount(labels.ravel())[: len(classes)]
    shown = sorted(np.argsort(-areas)[: min(_LEGEND_CLASSES, np.count_nonzero(areas))])
    size = 17 if len(shown) <= 12 else 15
    names, line = [_text(classes[index], size) for index in shown], size + 6
    column = max((name.shape[1] for name in names), default=0) + line + 12
    rows = -(-len(shown) // min(max(width // column, 1), 5))
    legend = np.full((rows * line, width, 3), 255, np.uint8)
    for place, (index, name) in enumerate(zip(shown, names, strict=True)):
        top, left = line * (place % rows), column * (place // rows)
        legend[top + 3 : top + size, left : left + size] = 80
        legend[top + 4 : top + size - 1, left + 1 : left + size - 1] = colours[index]
        _paste(legend, name, top, left + line)
    return legend


def draw_panel(
    image: np.ndarray,
    maps: Mapping[str, np.ndarray],
    classes: Sequence[str],
    palette: Sequence[Sequence[int]],
    limits: Mapping[str, float],
) -> np.ndarray:
    """Draw the panel, and return it as an RGB array.

    Args:
        image: H×W×3 RGB.
        maps: H×W `labels` and maps, under the names that they are stored with. With `truth`, where void is the
            number of classes, the errors are drawn too. The image shows where a map is NaN or a label is no class.
        classes: the class names.
        palette: an RGB colour for each class.
        limits: the scale limits that a map's spec leaves open: the top under its name, the bottom under
            `NAME.bottom`.
    """
    scale = _TILE / max(image.shape[:2])
    height, width = (max(1, round(side * scale)) for side in image.shape[:2])

    def fitted(values: np.ndarray, smooth: bool) -> np.ndarray:
        between = cv2.INTER_AREA if values.shape[1] > width else cv2.INTER_LINEAR
        return cv2.resize(values, (width, height), interpolation=between if smooth else cv2.INTER_NEAREST)

    column, picture = max(width, _LEAST_TILE) + _GAP, fitted(image, True)
    tiles: list[tuple[str, np.ndarray, np.ndarray | None]] = [("Image", picture, None)]
    labels, truth = (fitted(maps[k].astype(np.uint16), False) if k in maps else None for k in ("labels", "truth"))
    if labels is not None:
        tiles.append(("Prediction", with_outlines(picture, labels, palette), None))
    if labels is not None and truth is not None:
        tiles.append(("Errors", with_errors(picture, labels, truth, len(classes)), None))
    legend = np.zeros((0, 0, 3), np.uint8)
    if labels is not None:
        legend = _legend(labels, classes, np.asarray(palette, np.uint8), column * len(tiles) - _GAP)
    for name, own in map_scales(len(classes), limits).items():
        if name in maps and own.spec.in_panel:
            values = fitted(maps[name].astype(np.float32, copy=False), True)
            with _FIGURE_LOCK:
                colour_bar = _colour_bar(own, column, *own.exceeded(values))
            tiles.append((own.spec.title, _heat_map(values, own, picture), colour_bar))

    foot = max(_FOOT, len(legend) + _GAP)
    panel = np.full((_TITLE + height + foot, column * len(tiles) + _GAP, 3), 255, np.uint8)
    for index, (title, tile, bar) in enumerate(tiles):
        middle = (_GAP + column) // 2 + index * column
        for top, part in ((_TITLE - 30, _text(title, 21)), (_TITLE, tile), (_TITLE + height, bar)):
            if part is not None:
                _paste(panel, part, top, middle - part.shape[1] // 2)
    _paste(panel, legend, _TITLE + height + 12, _GAP)
    return panel
