"""Read the inputs of `predict`: a small image whole, and a large one so that it can be predicted in pieces."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from mmengine.structures import PixelData

from mmseg_vbll.apis.prediction.given_labels import GivenLabels
from mmseg_vbll.inference.model import LoadedModel
from mmseg_vbll.inference.pieces import Piece, packed_pieces, raster_pieces, reads_by_window
from mmseg_vbll.io.decoded import Decoded
from mmseg_vbll.io.geotiff import Grid, read_grid
from mmseg_vbll.io.image_format import Raster
from mmseg_vbll.io.scene import Scene, SceneFile, blocks_of
from mmseg_vbll.runs.folder import OutputFolder
from mmseg_vbll.runs.image_result import view_picture, view_step

# An image with more pixels, before or after scaling, is large. The default maps of this many take 100 MB.
_LARGE_PIXELS = 2**22

#: Each piece of a prediction, and which of its pixels hold data.
Pieces = Iterator[tuple[Piece, np.ndarray | None]]


@dataclass(frozen=True)
class SmallImage:
    """`packed` is what the test pipeline returned, and `picture` is at the page's size."""

    path: Path
    packed: dict[str, Any]
    picture: np.ndarray | None
    valid: np.ndarray | None
    grid: Grid | None


@dataclass(frozen=True)
class LargeImage:
    """`source` is a file to read by window, its pixels, or what a pipeline that needs them all returned."""

    path: Path
    source: SceneFile | Raster | dict[str, Any]
    size: tuple[int, int]
    grid: Grid | None
    picture: np.ndarray | None = None
    valid: np.ndarray | None = None
    mask: np.ndarray | None = None


def _picture_of(scene: Scene) -> np.ndarray:
    step = view_step(scene.size)
    picture = np.empty((*(math.ceil(side / step) for side in scene.size), 3), np.uint8)
    for block in blocks_of(scene.size, step):
        room = picture[tuple(slice(span.start // step, math.ceil(span.stop / step)) for span in block)]
        whole = scene.picture(*block)
        room[:] = cv2.resize(whole, room.shape[1::-1], interpolation=cv2.INTER_AREA)
    return picture


def _with_masks(pieces: Iterable[Piece], image: LargeImage) -> Pieces:
    for piece in pieces:
        window = piece.rows, piece.columns
        if image.mask is not None:
            piece.sample.gt_sem_seg = PixelData(data=torch.from_numpy(image.mask[window].astype(np.int32))[None])
        yield piece, None if image.valid is None else image.valid[window]


class ImageReader:
    """Reads what a run needs of each input."""

    def __init__(self, model: LoadedModel, folder: OutputFolder, labels: GivenLabels | None) -> None:
        self._model, self._folder, self._labels = model, folder, labels
        self._format = model.data.image_format

    def _grid(self, path: Path, file: Decoded) -> Grid | None:
        return read_grid(path) if file.georeferenced and self._folder.geotiffs else None

    def read(self, path: Path) -> SmallImage | LargeImage:
        model, by_window = self._model, reads_by_window(self._model)
        scene = SceneFile.at(path) if by_window and not self._labels else None
        most = _LARGE_PIXELS / max(math.prod(model.scaling.of(path)), 1)
        if scene and math.prod(scene.size) > most:
            return LargeImage(path, scene, scene.size, self._grid(path, scene.header))
        image = self._labels.read(path) if self._labels else model.data.read(path)
        assert image.file is not None
        grid = self._grid(path, image.file)
        picture = view_picture(model.data.picture(image)) if self._folder.draws else None
        if math.prod(image.file.values.shape[:2]) <= most:
            return SmallImage(path, model.pack(image), picture, image.valid, grid)
        if by_window and image.raster:
            return LargeImage(path, image.raster, image.raster.size, grid, picture, image.valid, image.mask)
        packed = model.pack(replace(image, mask=None))
        return LargeImage(path, packed, packed["data_samples"].ori_shape, grid, picture, image.valid, image.mask)

    @contextmanager
    def open(self, image: LargeImage, keep_logits: bool) -> Iterator[tuple[np.ndarray | None, Pieces]]:
        """Yields the picture, and the pieces, each of which is predicted when it is asked for."""
        model, path, source = self._model, image.path, image.source
        if isinstance(source, dict):
            yield image.picture, _with_masks(packed_pieces(model, source, keep_logits), image)
        elif isinstance(source, Raster):
            yield image.picture, _with_masks(raster_pieces(model, source, path, keep_logits), image)
        else:
            with source.open(self._format) as scene:
                picture = _picture_of(scene) if self._folder.draws else None
                pieces = raster_pieces(model, scene, path, keep_logits)
                yield picture, ((piece, scene.part(piece.rows, piece.columns).valid) for piece in pieces)
