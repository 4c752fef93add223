"""Tell the images that a model has learned from those that it has not. An entry is a dataset and an index."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

Entry = tuple[Any, int]


def image_paths(entries: Iterable[Entry]) -> list[Path]:
    """The entries' image files. An entry that is no local file has none."""
    infos = (dataset.get_data_info(index) for dataset, index in entries if hasattr(dataset, "get_data_info"))
    paths = (info.get("img_path") for info in infos)
    return [Path(path) for path in paths if isinstance(path, str | Path) and Path(path).is_file()]


def _digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


def unseen(entries: Sequence[Entry], learned: Sequence[Path]) -> list[Entry]:
    """The entries whose image is neither one of `learned` nor a copy of one."""
    paths = [image_paths([entry]) for entry in entries]
    # Only files of one size can be equal, so few need reading.
    sizes = {path.stat().st_size for own in paths for path in own}
    alike = [path for path in learned if path.stat().st_size in sizes]
    sizes, digests = {path.stat().st_size for path in alike}, set(map(_digest, alike))
    return [
        entry
        for entry, own in zip(entries, paths, strict=True)
        if not any(path.stat().st_size in sizes and _digest(path) in digests for path in own)
    ]
