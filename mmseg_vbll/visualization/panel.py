"""One image, its prediction and its maps side by side."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from mmseg_vbll.visualization.no_data import label_colours
from mmseg_vbll.visualization.review_files import with_errors
from mmseg_vbll.visualization.scales import map_scales

# Inches. A tile is 360 pixels on its longer side.
_DPI, _TILE, _LEAST_TILE, _GAP, _TITLE, _FOOT = 150, 2.4, 1.7, 0.14, 0.3, 0.75
_LEGEND_CLASSES = 20
# About this many fit under the first two tiles.
_LEGEND_LETTERS = 64


def _shrink(values: np.ndarray, interpolation: int) -> np.ndarray:
    scale = _TILE * _DPI / max(values.shape[:2])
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


def _legend_entries(labels: np.ndarray, classes: Sequence[str], colours: np.ndarray) -> list[Patch]:
    """The predicted classes; the largest ones, if there are too many."""
    present, areas = np.unique(labels[labels < len(classes)], return_counts=True)
    shown = sorted(present[np.argsort(-areas)[:_LEGEND_CLASSES]])
    # A pair of dollar signs would start matplotlib's maths mode.
    names = [classes[index].replace("$", r"\$") for index in shown]
    return [
        Patch(facecolor=colours[index] / 255, edgecolor="0.3", linewidth=0.4, label=name)
        for index, name in zip(shown, names, strict=True)
    ]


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
    colours = np.asarray(palette, dtype=np.uint8)
    aspect = image.shape[0] / image.shape[1]
    tile_width, tile_height = max(_TILE / max(aspect, 1), _LEAST_TILE), _TILE * min(aspect, 1)
    scales, pictures = map_scales(len(classes), limits), dict(Image=image)
    shown = [name for name in scales if name in maps and scales[name].spec.in_panel]
    if "labels" in maps:
        pictures["Prediction"] = label_colours(maps["labels"], palette, image)
    if "truth" in maps:
        pictures["Errors"] = with_errors(image, maps["labels"], maps["truth"], len(classes))
    columns = len(pictures) + len(shown)
    width, height = columns * (tile_width + _GAP) + _GAP, tile_height + _TITLE + _FOOT
    figure = Figure(figsize=(width, height), dpi=_DPI)
    canvas = FigureCanvasAgg(figure)

    def box(column: int, bottom: float, tall: float, inset: float = 0) -> tuple[float, float, float, float]:
        left = _GAP + column * (tile_width + _GAP) + inset
        return left / width, bottom / height, (tile_width - 2 * inset) / width, tall / height

    tiles = [figure.add_axes(box(column, _FOOT, tile_height)) for column in range(columns)]
    titles = (*pictures, *(scales[name].spec.title for name in shown))
    for tile, title in zip(tiles, titles, strict=True):
        tile.set_axis_off()
        tile.set_title(title, fontsize=10, pad=4)
    for tile, (title, picture) in zip(tiles, pictures.items(), strict=False):
        smooth = title == "Image"
        shrunk = _shrink(picture, cv2.INTER_AREA if smooth else cv2.INTER_NEAREST)
        tile.imshow(shrunk, interpolation=None if smooth else "nearest")
    if "labels" in maps and (entries := _legend_entries(maps["labels"], classes, colours)):
        figure.legend(
            handles=entries,
            loc="upper left",
            bbox_to_anchor=(0, _FOOT / height),
            ncols=min(max(_LEGEND_LETTERS // (3 + max(len(str(entry.get_label())) for entry in entries)), 2), 5),
            fontsize=8 if len(entries) <= 12 else 7,
            frameon=False,
            handlelength=1,
            columnspacing=1,
        )

    for column, name in enumerate(shown, start=len(pictures)):
        bar = figure.add_axes(box(column, _FOOT - 0.2, 0.1, inset=0.1))
        if np.isnan(maps[name]).any():
            tiles[column].imshow(_shrink(image, cv2.INTER_AREA))
        scales[name].draw(_shrink(maps[name], cv2.INTER_AREA), tiles[column], bar)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()
