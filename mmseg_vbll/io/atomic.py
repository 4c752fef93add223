"""Atomic writes and folder locks: a reader never sees a partly written file, or a partly replaced set."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.listing import FOLDERS

FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
PARTIAL_SUFFIX = ".mmseg-vbll.part"


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield the name of a temporary file to write, and rename that file on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # The name is unique to this writer, and short enough for any file system.
    partial = path.with_name(f"{path.name[:50]}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        # A full disk's error names no file.
        if error.errno and error.filename in (None, str(partial)):
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write to a temporary file, and rename it on success."""
    with atomic_path(path) as partial, partial.open("wb") as file:
        yield file


def write_text(path: Path, text: str | Iterable[str]) -> None:
    """The text may come in pieces."""
    with atomic_write(path) as file:
        for piece in [text] if isinstance(text, str) else text:
            file.write(piece.encode(errors="backslashreplace"))


_LOCK = ".mmseg-vbll.lock"
# A set of new files takes these names in turn: being written, whole, and being moved to where the old ones were.
WRITING, _WHOLE, _MOVING = (f".mmseg-vbll.{step}" for step in ("writing", "whole", "moving"))


def _move_into_place(folder: Path) -> None:
    """Every old file goes before any new one comes, so the two sets never mix. Safe to repeat after a kill."""
    whole, moving = folder / _WHOLE, folder / _MOVING
    if whole.is_dir():
        for path in whole.iterdir():
            (folder / path.name).unlink(missing_ok=True)
        whole.rename(moving)
    if moving.is_dir():
        for path in list(moving.iterdir()):
            path.replace(folder / path.name)
        moving.rmdir()


@contextmanager
def lock_folder(folder: Path, wait: float = 0) -> Iterator[None]:
    """Create the folder and lock it, or raise DataError if another run holds it for over `wait` seconds.

    A killed run leaves no lock, and what it left half done is finished or deleted here.
    """
    lock, was_new = folder / _LOCK, not folder.exists()
    first_lock = not lock.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(lock).acquire(timeout=wait)
    except Timeout as error:
        raise DataError(f"Another run is writing to {folder}. Wait for it, or choose another folder.") from error
    with held:
        _move_into_place(folder)
        shutil.rmtree(folder / WRITING, ignore_errors=True)
        for pattern in (".", *(f"{name}/**" for name in FOLDERS)):
            for partial in list(folder.glob(f"{pattern}/*{PARTIAL_SUFFIX}")):
                partial.unlink()
        try:
            yield
        except Exception:
            # A refused command leaves nothing behind.
            with suppress(OSError):
                if first_lock:
                    lock.unlink()
                if was_new:
                    folder.rmdir()
            raise


def finish_replacing(folder: Path) -> None:
    """Call before reading files that `replace_together` writes, in case it is moving them or was killed."""
    while (folder / _WHOLE).is_dir() or (folder / _MOVING).is_dir():
        with suppress(DataError), lock_folder(folder, wait=0.1):
            pass


@contextmanager
def replace_together(folder: Path) -> Iterator[Path]:
    """Yield an empty folder. On success, the files written there replace those in the locked `folder` as one."""
    writing = folder / WRITING
    try:
        writing.mkdir()
        yield writing
        writing.rename(folder / _WHOLE)
    except OSError as error:
        if error.errno:
            error.filename = str(error.filename or folder).replace(str(writing), str(folder))
        raise
    finally:
        shutil.rmtree(writing, ignore_errors=True)
    _move_into_place(folder)


def _check_empty(folder: Path) -> None:
    if folder.is_file() or any(folder.glob("[!.]*")):
        raise DataError(f"{folder} is not an empty folder, and may hold corrected labels. Choose another.")


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yield a hidden folder. On success, its files become those of `folder`, which must be new or empty."""
    _check_empty(folder)
    if folder.is_dir():
        # It may be a mount point or a shell's working directory, so it is filled and not replaced.
        with lock_folder(folder):
            _check_empty(folder)
            with replace_together(folder) as hidden:
                yield hidden
        return
    beside = folder.with_name(f".{folder.name}.part")
    with lock_folder(beside):
        try:
            _check_empty(folder)
            yield beside / WRITING
            (beside / WRITING).rename(folder)
        finally:
            shutil.rmtree(beside, ignore_errors=True)
