"""Tell a lack of memory, which an image's size causes, from other errors."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import cv2
import torch

from mmseg_vbll.errors import DataError

# torch on a CPU or on MPS, and OpenCV, have no error class for it.
_MESSAGES = re.compile("can't allocate memory|not enough memory|out of memory|Insufficient memory|bad_alloc")


@contextmanager
def wrap_memory_errors(source: object) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, cv2.error) as error:
        if not (isinstance(error, MemoryError | torch.OutOfMemoryError) or _MESSAGES.search(str(error))):
            raise
        raise DataError(f"{source} is too large for the memory ({error!r}). Cut it into tiles.") from error
