"""An array in a file, for one that is too large to hold."""

from typing import IO, Any

import numpy as np


class ArrayFile:
    """An `.npy` file of …×H×W values, with the number type and the leading dimensions of `like`."""

    def __init__(self, file: IO[bytes], like: np.ndarray, size: tuple[int, int]) -> None:
        self.shape = (*like.shape[:-2], *size)
        np.lib.format.write_array_header_1_0(
            file, dict(descr=like.dtype.str, fortran_order=False, shape=self.shape)
        )
        self.file, self._start, self._dtype = file, file.tell(), like.dtype

    def write(self, top: int, left: int, values: np.ndarray) -> None:
        height, width = self.shape[-2:]
        for index, plane in enumerate(np.ascontiguousarray(values, self._dtype).reshape(-1, *values.shape[-2:])):
            for row, line in enumerate(plane, index * height + top):
                self.file.seek(self._start + (row * width + left) * line.itemsize)
                self.file.write(line.data)
        self.file.flush()

    def __getitem__(self, slices: Any) -> np.ndarray:
        """Read a part, once all is written. A map that stayed open would come to hold the whole file."""
        return np.array(np.memmap(self.file, self._dtype, "r", self._start, self.shape)[slices])
