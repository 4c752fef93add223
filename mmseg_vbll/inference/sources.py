"""Open an input image: decoded whole or, if it is a large TIFF, to be read a window at a time."""

import math
from contextlib import ExitStack
from pathlib import Path

import cv2
import numpy as np

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.decoded_image import DecodedImage
from mmseg_vbll.io.decoding import decode
from mmseg_vbll.io.geotiff import Grid, read_grid
from mmseg_vbll.io.image_format import ImageFormat, Raster
from mmseg_vbll.io.scene import Scene, SceneFile, blocks_of
from mmseg_vbll.runs.image_result import view_picture, view_step


class ImageSource(ExitStack):
    """An image, with its values as the model takes them. Read it inside a `with` block, in that block's thread.

    Attributes:
        path: its file. None for an array.
        size: its height and width.
        file: the stored values, if it is decoded whole.
        raster: all the scaled values, likewise. None too if only the config's own loader can scale them.
    """

    def __init__(
        self,
        path: Path | None,
        content: DecodedImage | SceneFile,
        image_format: ImageFormat,
        raster: Raster | None = None,
    ) -> None:
        super().__init__()
        self.path, self.raster, self._format = path, raster, image_format
        self._scene_file = content if isinstance(content, SceneFile) else None
        self.file = content if isinstance(content, DecodedImage) else None
        header = content.header if isinstance(content, SceneFile) else content
        self.size = content.size if isinstance(content, SceneFile) else content.values.shape[:2]
        self._georeferenced, self._valid = header.georeferenced, raster.valid if raster else None
        self._scene: Scene | None = None
        self._picture: np.ndarray | None = None

    def __enter__(self) -> "ImageSource":
        if self._scene_file:
            self._scene = self.enter_context(self._scene_file.open(self._format))
        return self

    @property
    def name(self) -> str:
        """What messages call it."""
        return str(self.path or "The array")

    def read(self, rows: slice, columns: slice) -> Raster:
        pixels = self._scene or self.raster
        assert pixels is not None
        return pixels.part(rows, columns)

    def valid(self, rows: slice, columns: slice) -> np.ndarray | None:
        """Which of those pixels hold data. None if all do."""
        if self._scene:
            return self.read(rows, columns).valid
        return None if self._valid is None else self._valid[rows, columns]

    def grid(self) -> Grid | None:
        """Where it lies on the ground, if its file says."""
        return read_grid(self.path) if self.path and self._georeferenced else None

    def picture(self) -> np.ndarray | None:
        """H×W×3 RGB bytes at the review page's size. It is made once, and outlasts `free`."""
        if self._picture is None and self._scene:
            self._picture = _scene_picture(self._scene)
        elif self._picture is None and self.raster:
            self._picture = view_picture(self._format.picture(self.raster))
        return self._picture

    def free(self, keep_raster: bool) -> None:
        """Drop the decoded values, once the network's input has been made from them."""
        self.file, self.raster = None, self.raster if keep_raster else None


def _scene_picture(scene: Scene) -> np.ndarray:
    step = view_step(scene.size)
    picture = np.empty((*(math.ceil(side / step) for side in scene.size), 3), np.uint8)
    for block in blocks_of(scene.size, step):
        target = picture[tuple(slice(span.start // step, math.ceil(span.stop / step)) for span in block)]
        target[:] = cv2.resize(scene.picture(*block), target.shape[1::-1], interpolation=cv2.INTER_AREA)
    return picture


def open_image(
    image: Path | DecodedImage,
    image_format: ImageFormat,
    custom_loader: bool = False,
    most_decoded: float = math.inf,
) -> ImageSource:
    """Open a file, or an array's values. A TIFF of more than `most_decoded` pixels is read by window.

    With `custom_loader`, the config scales the values itself, so they need not suit `image_format`.
    """
    path = image if isinstance(image, Path) else None
    scene = SceneFile.at(path) if path and math.isfinite(most_decoded) else None
    if scene and math.prod(scene.size) > most_decoded:
        return ImageSource(path, scene, image_format)
    # Also for a custom loader, since OpenCV would fill in a truncated file, and drop later pages.
    file = decode(image) if isinstance(image, Path) else image
    try:
        return ImageSource(path, file, image_format, image_format.read(file, path or "The array"))
    except DataError:
        if not custom_loader:
            raise
        return ImageSource(path, file, image_format)
