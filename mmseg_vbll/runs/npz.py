"""Write an `.npz` of image-sized arrays a window at a time, without holding any of them."""

import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from mmseg_vbll.io.atomic import atomic_write


class _ArrayFile:
    """An `.npy` file of …×H×W values, with the number type and the leading dimensions of `like`."""

    def __init__(self, file: IO[bytes], like: np.ndarray, size: tuple[int, int]) -> None:
        header = dict(descr=like.dtype.str, fortran_order=False, shape=(*like.shape[:-2], *size))
        np.lib.format.write_array_header_1_0(file, header)
        self.file, self._start, self._dtype, self._size = file, file.tell(), like.dtype, size

    def write(self, top: int, left: int, values: np.ndarray) -> None:
        height, width = self._size
        for index, plane in enumerate(np.ascontiguousarray(values, self._dtype).reshape(-1, *values.shape[-2:])):
            for row, line in enumerate(plane, index * height + top):
                self.file.seek(self._start + (row * width + left) * line.itemsize)
                self.file.write(line.data)


@contextmanager
def npz_writer(
    path: Path, size: tuple[int, int]
) -> Iterator[Callable[[int, int, Mapping[str, np.ndarray]], None]]:
    """Yields `write(top, left, arrays)`. Cover each pixel once. The file is written atomically.

    A zip file takes its members one after another, so the windows wait in nameless files beside it.
    """
    waiting: dict[str, _ArrayFile] = {}

    def write(top: int, left: int, arrays: Mapping[str, Any]) -> None:
        if all(values.shape[-2:] == size for values in arrays.values()):
            np.savez(file, **arrays)
            return
        for name, values in arrays.items():
            if name not in waiting:
                temporary = stack.enter_context(tempfile.TemporaryFile(dir=path.parent))  # noqa: SIM115
                waiting[name] = _ArrayFile(temporary, values, size)
            waiting[name].write(top, left, values)

    with atomic_write(path) as file, ExitStack() as stack:
        yield write
        if waiting:
            archive = stack.enter_context(zipfile.ZipFile(file, "w"))
            for name, array in waiting.items():
                with array.file, archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    array.file.seek(0)
                    shutil.copyfileobj(array.file, member, 2**20)
