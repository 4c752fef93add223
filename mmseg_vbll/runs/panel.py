"""Draw a panel: one image, its prediction and its maps side by side.

A matplotlib figure takes longer than a small network, so only the colour bars are one, and those are drawn once.
"""

import functools
import struct
import threading
import zlib
from collections.abc import Mapping, Sequence

import cv2
import imagecodecs
import numpy as np
from matplotlib import font_manager
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont

from mmseg_vbll.runs.drawing import TILE_SIDE, Scale, heat_map, is_tiny, map_scales, with_errors, with_outlines

# Pixels: the least width of a tile's column, and the room around a tile.
_LEAST_COLUMN, _GAP, _TITLE, _FOOT = 300, 20, 45, 112
_LEGEND_CLASSES = 20
# matplotlib is not safe in threads.
_FIGURE_LOCK = threading.Lock()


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


def _paste(panel: np.ndarray, part: np.ndarray, top: int, left: int) -> None:
    """Copy `part` into the panel, and cut off what does not fit."""
    room = panel[top : top + part.shape[0], max(left, 0) : max(left, 0) + part.shape[1]]
    room[:] = part[: room.shape[0], : room.shape[1]]


def _legend(labels: np.ndarray, classes: Sequence[str], colours: np.ndarray, width: int) -> np.ndarray:
    """Draw the names and colours of the predicted classes, or of the largest if there are too many."""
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
    raw_posterior: bool = False,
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
        raw_posterior: whether the model's width was never set.
    """
    zoom = TILE_SIDE / max(image.shape[:2])
    height, width = (max(1, round(side * zoom)) for side in image.shape[:2])

    def fitted(values: np.ndarray, smooth: bool) -> np.ndarray:
        between = cv2.INTER_AREA if values.shape[1] > width else cv2.INTER_LINEAR
        # A tiny image's pixels stay squares. Blurred, they would take eight times the bytes.
        smooth = smooth and not is_tiny(image.shape)
        return cv2.resize(values, (width, height), interpolation=between if smooth else cv2.INTER_NEAREST)

    column, picture = max(width, _LEAST_COLUMN) + _GAP, fitted(image, True)
    tiles: list[tuple[str, np.ndarray, np.ndarray | None]] = [("Image", picture, None)]
    labels, truth = (fitted(maps[k].astype(np.uint16), False) if k in maps else None for k in ("labels", "truth"))
    if labels is not None:
        tiles.append(("Prediction", with_outlines(picture, labels, palette), None))
    if labels is not None and truth is not None:
        tiles.append(("Errors", with_errors(picture, labels, truth, len(classes)), None))
    legend = np.zeros((0, 0, 3), np.uint8)
    if labels is not None:
        legend = _legend(labels, classes, np.asarray(palette, np.uint8), column * len(tiles) - _GAP)
    for name, scale in map_scales(len(classes), limits, raw_posterior).items():
        if name in maps and scale.spec.in_panel:
            values = fitted(maps[name].astype(np.float32, copy=False), True)
            with _FIGURE_LOCK:
                colour_bar = _colour_bar(scale, column, *scale.exceeded(values))
            shares = ((values - scale.bottom) / (scale.top - scale.bottom)).clip(0, 1)
            tile = heat_map(np.sqrt(shares) if scale.spec.square_root else shares, scale.spec.colours, picture)
            tiles.append((scale.spec.title, tile, colour_bar))

    foot = max(_FOOT, len(legend) + _GAP)
    panel = np.full((_TITLE + height + foot, column * len(tiles) + _GAP, 3), 255, np.uint8)
    for index, (title, tile, bar) in enumerate(tiles):
        middle = (_GAP + column) // 2 + index * column
        for top, part in ((_TITLE - 30, _text(title, 21)), (_TITLE, tile), (_TITLE + height, bar)):
            if part is not None:
                _paste(panel, part, top, middle - part.shape[1] // 2)
    _paste(panel, legend, _TITLE + height + 12, _GAP)
    return panel


def with_palette(panel: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Reduce a tiny image's panel to H×W indices and at most 256×3 colours."""
    # Maximum coverage spreads the colours evenly, so a rare class or a small peak keeps its own.
    chosen = Image.fromarray(panel[::3, ::3]).quantize(256, Image.Quantize.MAXCOVERAGE)
    indices = np.asarray(Image.fromarray(panel).quantize(palette=chosen, dither=Image.Dither.NONE))
    palette = np.array(chosen.getpalette(), np.uint8).reshape(-1, 3)
    palette[indices[0, 0]] = panel[0, 0]  # the paper stays white
    return indices, palette


def encode_png(picture: np.ndarray, palette: np.ndarray | None = None) -> bytes:
    """Encode H×W×3 bytes, or H×W indices, with libdeflate. The PNG libraries' zlib takes twice as long or more."""

    def chunk(kind: bytes, content: bytes) -> bytes:
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    height, width = picture.shape[:2]
    # Each row starts with its filter's number. With none, a colour map's few colours compress best.
    rows = np.pad(picture.reshape(height, -1), ((0, 0), (1, 0)))
    colour_type, level = (2, 1) if palette is None else (3, 9)
    chunks = [
        chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, colour_type, 0, 0, 0)),
        b"" if palette is None else chunk(b"PLTE", palette.tobytes()),
        chunk(b"IDAT", bytes(imagecodecs.deflate_encode(rows.tobytes(), level=level))),
        chunk(b"IEND", b""),
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)
