"""A finished run seen as square windows, so that one large image can be audited like many small ones."""

import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property, lru_cache
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from mmseg_vbll.errors import ConfigError
from mmseg_vbll.io.geotiff import Grid, open_raster, read_grid
from mmseg_vbll.io.scene import SceneFile
from mmseg_vbll.log import progress_bar
from mmseg_vbll.objects.finding import Box, FoundObject
from mmseg_vbll.runs.folder import RunFolder
from mmseg_vbll.runs.image_files import GEOTIFF
from mmseg_vbll.runs.score_table import ScoreTable

_LEAST_SIDE, _MOST_SIDE, _MOST_WINDOWS = 16, 8192, 250_000


class WindowedRun(RunFolder):
    """Its images are the windows of `whole`'s, on a grid from the top left. Those at the far edges are smaller.

    It is only read. Use it in a `with` block, and go through the windows in the order of their names, since the
    last large image stays open.
    """

    def __init__(self, whole: RunFolder, side: int) -> None:
        if not _LEAST_SIDE <= side <= _MOST_SIDE:
            raise ConfigError(f"--window is {side}. Give a side from {_LEAST_SIDE} to {_MOST_SIDE:,} pixels.")
        super().__init__(whole.root, whole.spec)
        self.whole, self.side, self._open_files = whole, side, ExitStack()
        self._readers = lru_cache(1)(self._open)

    def __enter__(self) -> "WindowedRun":
        return self

    def __exit__(self, *_: Any) -> None:
        self._open_files.close()

    def _name(self, image: str, top: int, left: int) -> str:
        return f"{image}_x{left}_y{top}_w{self.side}"

    def image_of(self, name: str) -> str:
        return name.rsplit("_", 3)[0]

    def place(self, name: str) -> tuple[str, Box]:
        image, left, top, _ = name.rsplit("_", 3)
        starts = zip((int(top[1:]), int(left[1:])), self.whole.size(image), strict=True)
        rows, columns = (slice(start, min(start + self.side, length)) for start, length in starts)
        return image, (rows, columns)

    def holder(self, image: str, found: FoundObject) -> str:
        x, y = found.outline.point_on_surface().coords[0]
        return self._name(image, *(int(value // self.side) * self.side for value in (y, x)))

    def source(self, name: str) -> Path:
        """No such file exists, but labels are matched to it by name."""
        return self.whole.source(self.image_of(name)).with_name(f"{PurePosixPath(name).name}.png")

    def grid(self, name: str) -> Grid | None:
        """Where the window lies, if a transform can say that."""
        image, box = self.place(name)
        grid = read_grid(self.whole.source(image)).part(*box) if self.whole.record(image).georeferenced else None
        return grid if grid and grid.transform else None

    def _open(self, image: str) -> dict[str, Any]:
        """Close the last image. What is read of this one is kept here, by its kind."""
        self._open_files.close()
        return {}

    def labels(self, name: str) -> np.ndarray:
        image, (rows, columns) = self.place(name)
        opened, in_tiff = self._readers(image), self.whole.record(image).georeferenced
        if "labels" not in opened and in_tiff:
            opened["labels"] = self._open_files.enter_context(open_raster(self.whole.label_file(image, GEOTIFF)))
        elif "labels" not in opened:
            opened["labels"] = self.whole.labels(image)
        if not in_tiff:
            return opened["labels"][rows, columns].copy()
        values = opened["labels"].read(1, window=((rows.start, rows.stop), (columns.start, columns.stop)))
        return self.as_indices(values, self.spec.geotiff_values)

    def picture(self, name: str) -> np.ndarray:
        image, box = self.place(name)
        opened, source = self._readers(image), self.whole.source(image)
        if "picture" not in opened:
            scene = SceneFile.at(source) if source.is_file() else None
            opening = scene and scene.open(self.spec.image_format)
            opened["picture"] = self._open_files.enter_context(opening) if opening else self.whole.picture(image)
        picture = opened["picture"]
        return picture[box] if isinstance(picture, np.ndarray) else picture.picture(*box)

    def _all_names(self) -> Iterator[str]:
        for image in self.whole.dice_by_name():
            for top, left in itertools.product(*(range(0, side, self.side) for side in self.whole.size(image))):
                yield self._name(image, top, left)

    @cached_property
    def table(self) -> ScoreTable:
        """The size and the predicted shares of each window that has data, and its image's expected Dice."""
        whole, dice, classes = self.whole.table, self.whole.dice_by_name(), self.spec.classes
        total = sum(math.prod(math.ceil(side / self.side) for side in self.whole.size(image)) for image in dice)
        if total > _MOST_WINDOWS:
            raise ConfigError(
                f"{self.root} has {total:,} windows of {self.side} pixels, and the most is {_MOST_WINDOWS:,}. "
                "Give a larger --window."
            )
        pixel_areas, rows = whole.numbers("area_m2") / np.maximum(whole.numbers("pixels"), 1), []
        for name in progress_bar(self._all_names(), "Measuring", total, unit="window", delay=1):
            areas, image = np.bincount(self.labels(name).ravel(), minlength=len(classes)), self.image_of(name)
            if pixels := int(areas[: len(classes)].sum()):
                ground = pixels * pixel_areas[whole.index[image]]
                rows.append((name, dice[image], pixels, ground, *areas[: len(classes)] / pixels))
        header = ["name", "expected_dice", "pixels", "area_m2", *(f"share_{name}" for name in classes)]
        return ScoreTable({column: [row[at] for row in rows] for at, column in enumerate(header)})
