"""Keep what a user has changed in a run's folder, where a run would otherwise replace it."""

import filecmp
import itertools
import shutil
import zlib
from pathlib import Path

from mmseg_vbll.io.listing import EDITS
from mmseg_vbll.log import logger


def checksum_of(path: Path) -> int | None:
    return zlib.crc32(path.read_bytes()) if path.is_file() else None


class Edits:
    """Copies files to the same place below the run's `EDITS` folder, and never replaces one there."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._copies: dict[Path, Path] = {}

    def keep(self, path: Path) -> None:
        first = self._root / EDITS / path.relative_to(self._root)
        later = (self._root / EDITS / str(count) / path.relative_to(self._root) for count in itertools.count(2))
        for copy in itertools.chain([first], later):
            if not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(path, copy)
                self._copies[copy] = path
                return
            if filecmp.cmp(path, copy, shallow=False):
                return

    def report(self) -> None:
        """Name the copies. One that the run has since written again, byte for byte, was no edit and is dropped."""
        copies, self._copies = self._copies, {}
        for copy, path in list(copies.items()):
            if path.parent != self._root and path.is_file() and filecmp.cmp(path, copy, shallow=False):
                copy.unlink()
                del copies[copy]
                for folder in itertools.takewhile(lambda folder: folder != self._root, copy.parents):
                    if not any(folder.iterdir()):
                        folder.rmdir()
        if copies:
            (copy, path), more = next(iter(copies.items())), len(copies) - 1
            others = f" So are {more:,} more files, in {self._root / EDITS}." if more else ""
            logger.info(f"{path} may hold your edits, and is kept as {copy}.{others}")
