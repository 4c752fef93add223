"""Write to a folder safely: one command at a time, and several files as one change."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from mmseg_vbll.errors import DataError
from mmseg_vbll.files.atomic import PARTIAL_SUFFIX
from mmseg_vbll.files.run_folders import FOLDERS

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
        shutil.rmtree(folder / _WRITING, ignore_errors=True)
        for place in (".", *(f"{name}/**" for name in FOLDERS)):
            for partial in list(folder.glob(f"{place}/*{PARTIAL_SUFFIX}")):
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
    writing = folder / _WRITING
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
