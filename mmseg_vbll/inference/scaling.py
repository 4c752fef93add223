"""Choose the factor by which an input is resized before the network, or ask for it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from mmseg_vbll.errors import CheckpointError, ConfigError, DataError
from mmseg_vbll.io.decoding import upright_size
from mmseg_vbll.io.pixel_size import SCALE_VERSION, pixel_sides
from mmseg_vbll.models.windows import LEAST_SIDE

#: The factors for the height and the width.
Scale = tuple[float, float]
UNSCALED: Scale = (1.0, 1.0)

_MOST_SCALE = 16
# An image is in doubt if both its sides are this many times those of every training image, or that much shorter.
_SIZE_FACTOR = 1.9
# Pictures that were cropped one by one come in many sizes. Those within this factor of the median count as it.
_MANY_SIZES, _SPREAD = 4, 2.5
# Ground sizes within the first factor are the same. Pixels coarser than the second lack what the model looks for.
_PIXEL_FACTOR, _MOST_ENLARGING = 1.05, 4.2
_IN_PYTHON = "In Python, give scale=."


def _times_outside(sides: Any, least: Any, most: Any) -> float:
    """How many times all `sides` exceed `most`, or fall short of `least`. Under 1 if they do not."""
    return max(np.min(np.divide(sides, most)), np.min(np.divide(least, sides)))


def _scale_between(wanted: Any, actual: Any) -> float:
    """The factor for each side that gives `actual` the area of `wanted`, to two digits, as one would type it."""
    return min(float(f"{math.sqrt(np.prod(wanted) / np.prod(actual)):.2g}"), _MOST_SCALE)


class Scaling:
    """The scale of each of a model's inputs.

    Args:
        record: the checkpoint's `scale_record`. Without one, inputs are taken as they are.
        given: the user's scale, which holds for every input.
        fixes_size: whether the test pipeline brings every image to one size.
        native_size: whether the user has said that images are to keep their sizes.
    """

    def __init__(
        self, record: Mapping[str, Any] | None, given: float | None, fixes_size: bool, native_size: bool
    ) -> None:
        if given is not None and not 0 < given <= _MOST_SCALE:
            raise ConfigError(f"--scale {given:g} is no factor for each side. Give one from 0 to {_MOST_SCALE}.")
        self.record, self._fixes_size, self._asks = record or {}, fixes_size, not (fixes_size or native_size)
        if self.record.get("version", 0) > SCALE_VERSION:
            raise CheckpointError("The checkpoint is from a newer mmseg-vbll. Upgrade mmseg-vbll.")
        self._given = None if given is None else float(given)
        #: The given scale, if it can make any result differ from the default's.
        self.setting = None if given == 1 and "pixel_sides" not in self.record else self._given

    def _pixel_sides(self, path: Path | None) -> tuple[float, float] | None:
        return pixel_sides(path) if path and "pixel_sides" in self.record else None

    def of(self, path: Path | None) -> Scale:
        """For a file, or for an array, that has passed `check`."""
        if self._given is not None:
            return self._given, self._given
        if self._fixes_size or not (pixel := self._pixel_sides(path)):
            return UNSCALED
        down, across = (
            1.0 if least / _PIXEL_FACTOR <= side <= most * _PIXEL_FACTOR else side / median
            for side, least, median, most in zip(pixel, *self.record["pixel_sides"], strict=True)
        )
        return down, across

    def check(self, files: Iterable[Path], arrays: Iterable[Sequence[int]] = ()) -> list[Path]:
        """Refuse a file, or an array's size, whose scale is in doubt. Returns the scenes to be resampled."""
        if self._given is not None or not ((self.record and self._asks) or "pixel_sides" in self.record):
            return []
        sizes: list[tuple[object, Sequence[int]]] = [("The array", size) for size in arrays]
        scenes = []
        for path in files:
            # Such a file is reported when it is read.
            with suppress(DataError, OSError, MemoryError):
                size, pixel = upright_size(path), self._pixel_sides(path)
                scenes += [(path, size, pixel)] if pixel else []
                sizes += [] if pixel else [(path, size)]
        for scene in scenes:
            self._check_scene(*scene)
        # No scale would make a picture of an icon.
        sizes = [(source, size) for source, size in sizes if max(size) >= LEAST_SIDE]
        if sizes and self._asks:
            self._check_sizes(sizes)
        return [path for path, *_ in scenes if self.of(path) != UNSCALED]

    def _check_scene(self, path: Path, size: Sequence[int], pixel: tuple[float, float]) -> None:
        pixels = np.sqrt(np.prod(self.record["pixel_sides"], axis=1))
        side, factor = math.sqrt(math.prod(pixel)), _scale_between(pixel, self.record["pixel_sides"][1])
        fact = f"{path} has pixels of {side:.3g} m, and the model learned from pixels of {pixels[1]:.3g} m"
        if self._fixes_size:
            extent, extents = side * math.sqrt(math.prod(size)), pixels * np.sqrt(np.prod(self.record["sides"], 1))
            if _times_outside(extent, extents[0], extents[2]) > _PIXEL_FACTOR**4:
                raise DataError(
                    f"{fact}. It is {extent:,.0f} m across and they were {extents[1]:,.0f} m, but the config "
                    "resizes all images to one size. Give --native-size to resample it to the training images' "
                    f"pixels, or --scale 1 to resize it as the config does. {_IN_PYTHON}"
                )
        elif max(self.of(path)) > _MOST_ENLARGING:
            raise DataError(
                f"{fact}, so it lacks the detail that the model needs. Train on such scenes or, to enlarge it "
                f"all the same, give --scale {factor:g}. {_IN_PYTHON}"
            )

    def _check_sizes(self, sizes: Sequence[tuple[object, Sequence[int]]]) -> None:
        least, median, most = self.record["sides"]
        sides = [sorted(size) for _, size in sizes]
        usual, varied = np.median(sides, axis=0), len({*map(tuple, sides)}) >= _MANY_SIZES
        usual_fits = varied and _times_outside(usual, least, most) < _SIZE_FACTOR
        doubtful = [
            entry
            for entry, shape in zip(sizes, sides, strict=True)
            if _times_outside(shape, least, most) >= _SIZE_FACTOR
            and not (usual_fits and _times_outside(shape, usual, usual) < _SPREAD)
        ]
        if not doubtful:
            return
        source, (height, width) = sorted(doubtful, key=lambda entry: math.prod(entry[1]))[len(doubtful) // 2]
        factor = _scale_between(median, (height, width))
        same, other = ("finer", "a wider view") if factor < 1 else ("coarser", "a part of a view")
        apart = (
            f" {len(doubtful):,} of the {len(sizes):,} images have such sizes. --scale holds for all, so predict "
            "those in a run of their own if they need another."
        )
        raise DataError(
            f"{source} has {width}×{height} pixels, and the model learned from images of about "
            f"{median[1]:.0f}×{median[0]:.0f}. If it is a {same} picture of the same kind of view, give --scale "
            f"{factor:g}. If it is {other}, with things as many pixels across as in "
            f"training, give --scale 1.{apart if len(doubtful) < len(sizes) else ''} {_IN_PYTHON}"
        )
