"""The images of a teaching session, with large ones cut into parts: their pixels, pictures and network inputs."""

import itertools
import math
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from torch import Tensor

from mmseg_vbll.errors import DataError
from mmseg_vbll.inference.failures import wrap_memory_errors
from mmseg_vbll.inference.model import LoadedModel
from mmseg_vbll.inference.sources import ImageSource
from mmseg_vbll.io.decoded_image import DecodedImage
from mmseg_vbll.io.decoding import upright_size
from mmseg_vbll.io.image_format import Raster
from mmseg_vbll.log import logger
from mmseg_vbll.models.windows import LEAST_SIDE
from mmseg_vbll.runs.drawing import for_display

# An image stays whole if it has no more than this many times a window's pixels, and no longer side.
_WHOLE_AREA, _WHOLE_SIDE = 4 / 3, 2
_PICTURE_SIDE = 2048
# Opening a large image takes a pass over all of it, so the last few stay open.
_OPEN_FILES = 2


@dataclass(frozen=True)
class Part:
    """A whole image, or some rows and columns of a large one.

    Attributes:
        file: the image's path below the folder.
        file_size: its height and width.
        top: the part's first row in it.
        left: and first column.
        size: the part's height and width.
        name: what the page calls it.
    """

    file: str
    file_size: tuple[int, int]
    top: int
    left: int
    size: tuple[int, int]
    name: str

    @property
    def box(self) -> tuple[int, int, int, int]:
        """Top, left, bottom and right."""
        return self.top, self.left, self.top + self.size[0], self.left + self.size[1]

    @property
    def zoom(self) -> float:
        """How many of the picture's pixels one of the image's spans."""
        return min(1, _PICTURE_SIDE / max(self.size))

    @property
    def picture_size(self) -> tuple[int, int]:
        return max(round(self.size[0] * self.zoom), 1), max(round(self.size[1] * self.zoom), 1)

    def to_file(self, points: np.ndarray) -> np.ndarray:
        """From x and y in the picture to those in the whole image."""
        return points / self.zoom + (self.left, self.top)

    def to_picture(self, points: np.ndarray) -> np.ndarray:
        return (points - (self.left, self.top)) * self.zoom


def cut(file: str, size: tuple[int, int], window: float) -> list[Part]:
    """The image whole or, if it is well over the network's `window` a side, in equal parts that fit that."""
    if math.prod(size) <= _WHOLE_AREA * window**2 and max(size) <= _WHOLE_SIDE * window:
        return [Part(file, size, 0, 0, size, file)]
    rows, columns = (
        list(itertools.pairwise(np.linspace(0, side, math.ceil(side / window) + 1).astype(int).tolist()))
        for side in size
    )
    return [
        Part(file, size, top, left, (bottom - top, right - left), f"{file} [row {row}, column {column}]")
        for row, (top, bottom) in enumerate(rows, 1)
        for column, (left, right) in enumerate(columns, 1)
    ]


class _OpenFile:
    """A large image with a thread of its own, since GDAL must read a file in the thread that opened it."""

    def __init__(self, model: LoadedModel, path: Path) -> None:
        self.thread = ThreadPoolExecutor(1)
        self._source = self.thread.submit(lambda: model.open_image(path, by_window=True).__enter__())

    def read(self, part: Part) -> Raster:
        top, left, bottom, right = part.box
        _check_size(self._source.result(), part)
        return self._source.result().read(slice(top, bottom), slice(left, right))

    def close(self) -> None:
        self.thread.submit(lambda: self._source.result().close())
        self.thread.shutdown(wait=False)


def _check_size(source: ImageSource, part: Part) -> None:
    if tuple(source.size) != part.file_size:
        raise DataError(f"{source.name} has changed its size since `teach` started. Start it again.")


class Images:
    """The `files` below the folder `root`, as `model` takes them. Any thread may read them.

    Attributes:
        bands: how many the network takes.
        parts: of all files whose headers can be read. A part's id is its index.
        parts_of: the ids of each file's parts.
        unreadable: the reason for each file that is skipped. It grows as files are read.
        window: the model's, enlarged to hold each image that stays whole, as the network gets it.
    """

    def __init__(self, root: Path, files: Sequence[Path], model: LoadedModel) -> None:
        self.root, self._model, self.bands = root, model, len(model.image_format.mean) or 3
        self.parts: list[Part] = []
        self.parts_of: dict[str, range] = {}
        self.unreadable: dict[str, str] = {}
        self.window: Sequence[int] = model.cfg.model.test_cfg.crop_size
        self._open: dict[str, _OpenFile] = {}
        self._lock = threading.Lock()
        for path in files:
            file = path.relative_to(root).as_posix()
            try:
                parts = self._cut(path, file)
            except (DataError, OSError) as error:
                self._skip(file, error)
                continue
            self.parts_of[file] = range(len(self.parts), len(self.parts) + len(parts))
            self.parts += parts

    def _cut(self, path: Path, file: str) -> list[Part]:
        size, pipeline = upright_size(path), self._model.pipeline
        resizing = math.prod(step.get("scale_factor") or 1 for step in pipeline.steps)
        scale = resizing * max(self._model.scaling.of(path))
        if min(size) * scale < LEAST_SIDE:
            raise DataError(f"{path} has {size[1]}×{size[0]} pixels, which is too small to learn from.")
        if pipeline.fixes_size:
            return cut(file, size, math.inf)
        parts = cut(file, size, min(self._model.cfg.model.test_cfg.crop_size) / scale)
        if len(parts) == 1:
            self.window = [max(least, round(side * scale)) for least, side in zip(self.window, size, strict=True)]
        return parts

    def _skip(self, file: str, error: Exception) -> None:
        if file not in self.unreadable:
            logger.warning(f"Skipped: {error}")
            # A new dict, since other threads may be going through the old one.
            self.unreadable = self.unreadable | {file: str(error)}

    def is_readable(self, index: int) -> bool:
        return self.parts[index].file not in self.unreadable

    def _read(self, part: Part) -> Raster:
        if part.size == part.file_size:
            source = self._model.open_image(self.root / part.file)
            _check_size(source, part)
            return source.read(slice(None), slice(None))
        with self._lock:
            file = self._open.pop(part.file, None) or _OpenFile(self._model, self.root / part.file)
            self._open[part.file] = file
            if len(self._open) > _OPEN_FILES:
                self._open.pop(next(iter(self._open))).close()
            reading = file.thread.submit(file.read, part)
        return reading.result()

    def read(self, index: int) -> Raster:
        """Raises DataError, after which the file counts as unreadable."""
        part = self.parts[index]
        if part.file not in self.unreadable:
            try:
                with wrap_memory_errors(self.root / part.file):
                    return self._read(part)
            except (DataError, OSError) as error:
                self._skip(part.file, error)
        raise DataError(self.unreadable[part.file])

    def picture(self, index: int) -> np.ndarray:
        """H×W×3 RGB bytes, with the contrast and the chequerboard of the review page."""
        raster, (height, width) = self.read(index), self.parts[index].picture_size
        picture = for_display(np.ascontiguousarray(self._model.image_format.picture(raster)), raster.valid)
        return cv2.resize(picture, (width, height), interpolation=cv2.INTER_AREA)

    def network_input(self, index: int, raster: Raster) -> Tensor:
        """The 1×C×H×W tensor that `predict` would make of a part's pixels."""
        path = self.root / self.parts[index].file
        source = ImageSource(path, DecodedImage(raster.values), self._model.image_format, raster)
        image, _ = self._model.prepare(source)
        return image.read(slice(0, image.size[0]), slice(0, image.size[1]))

    def close(self) -> None:
        with self._lock:
            while self._open:
                self._open.popitem()[1].close()
