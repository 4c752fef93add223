"""Keep two runs from writing to one folder at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from mmseg_vbll.errors import DataError


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Create the folder and lock it, or raise DataError if another run has. A killed run leaves no lock."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / ".mmseg-vbll.lock").acquire(blocking=False)
    except Timeout as error:
        raise DataError(f"Another run is writing to {folder}. Wait for it, or choose another folder.") from error
    with held:
        yield
