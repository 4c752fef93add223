"""List the images of built datasets, through any wrappers. `settings.plain_datasets` unwraps their settings."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from torch.utils.data import Subset

#: An unwrapped dataset, and the index of an image in it.
Entry = tuple[Any, int]


def unwrap_datasets(dataset: Any) -> list[Any]:
    """Return the datasets inside any nesting of wrappers that repeat, join or mix them. Also takes a list."""
    if isinstance(dataset, list | tuple):
        return [inner for part in dataset for inner in unwrap_datasets(part)]
    inner = getattr(dataset, "datasets", getattr(dataset, "dataset", None))
    # A Subset has fewer images than the dataset inside it.
    return [dataset] if inner is None or isinstance(dataset, Subset) else unwrap_datasets(inner)


def _image_path(dataset: Any, index: int) -> Path | None:
    path = dataset.get_data_info(index).get("img_path") if hasattr(dataset, "get_data_info") else None
    return Path(path) if isinstance(path, str | os.PathLike) else None


def unique_images(dataset: Any) -> Iterator[Entry]:
    """Yield an entry for each image, skipping those that an earlier dataset has."""
    in_earlier_parts: Counter[object] = Counter()
    for part in unwrap_datasets(dataset):
        # Entries of one dataset that share a file may be different tiles of it, so they all count.
        in_this_part: Counter[object] = Counter()
        for index in range(len(part)):
            path = _image_path(part, index)
            key = os.path.abspath(path) if path else (id(part), index)
            in_this_part[key] += 1
            if in_this_part[key] > in_earlier_parts[key]:
                yield part, index
        in_earlier_parts |= in_this_part


def image_paths(entries: Iterable[Entry]) -> list[Path]:
    """Return the entries' image files. An entry that is no local file is skipped."""
    return [path for entry in entries if (path := _image_path(*entry)) and path.is_file()]


def copies_among(files: Sequence[Path], others: Sequence[Path]) -> set[Path]:
    """Return those of the files that have the bytes of one of the `others`."""
    # Only files of one size can be equal, so few need reading.
    sizes = {path.stat().st_size for path in files} & {path.stat().st_size for path in others}

    def digests(paths: Iterable[Path]) -> dict[Path, bytes]:
        return {path: hashlib.sha256(path.read_bytes()).digest() for path in paths if path.stat().st_size in sizes}

    known = set(digests(others).values())
    return {path for path, digest in digests(files).items() if digest in known}


def unseen(entries: Sequence[Entry], learned: Sequence[Path]) -> list[Entry]:
    """Return the entries whose image file has other bytes than all of `learned`."""
    copies = copies_among(image_paths(entries), learned)
    return [entry for entry in entries if _image_path(*entry) not in copies]
