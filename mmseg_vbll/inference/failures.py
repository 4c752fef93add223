"""Explain the two failures of a prediction that a user can fix: too little memory, and no compiler."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import cv2
import torch

from mmseg_vbll.errors import ConfigError, DataError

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


@contextmanager
def wrap_compile_errors(model: Any, retry: Callable[[], object]) -> Iterator[None]:
    """torch.compile's errors share no base class. It is at fault if `retry` works without it."""
    try:
        yield
    except Exception as error:
        if not getattr(model, "compiled", False) or isinstance(error, torch.OutOfMemoryError | DataError):
            raise
        model.compiled = False
        try:
            retry()
        finally:
            model.compiled = True
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"torch.compile failed ({cause}). It needs a C++ compiler, and on a GPU also Triton. "
            "Install them, or leave out --compile."
        ) from error
