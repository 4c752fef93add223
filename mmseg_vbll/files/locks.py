"""Write to a folder safely: one command at a time, and several files as one change."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from mmseg_vbll.errors import DataError

_LOCK = ".mmseg-vbll.lock"
# A set of new files takes these names in turn: being written, whole, and being moved to where the old ones were.
_WRITING, _WHOLE, _MOVING = (f".mmseg-vbll.{step}" for step in ("writing", "whole", "moving"))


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
def lock_folder(folder: Path) -> Iterator[None]:
    """Create the folder and lock it, or raise DataError if another run has. A killed run leaves no lock."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / _LOCK).acquire(blocking=False)
    except Timeout as error:
        raise DataError(f"Another run is writing to {folder}. Wait for it, or choose another folder.") from error
    with held:
        _move_into_place(folder)
        yield


def finish_replacing(folder: Path) -> None:
    """Call before reading files that `replace_together` writes, in case a kill interrupted it."""
    if (folder / _WHOLE).is_dir() or (folder / _MOVING).is_dir():
        with lock_folder(folder):
            pass


@contextmanager
def replace_together(folder: Path) -> Iterator[Path]:
    """Yield an empty folder. On success, the files written there replace those in the locked `folder` as one."""
    writing = folder / _WRITING
    shutil.rmtree(writing, ignore_errors=True)
    writing.mkdir()
    try:
        yield writing
        writing.rename(folder / _WHOLE)
    finally:
        shutil.rmtree(writing, ignore_errors=True)
    _move_into_place(folder)
