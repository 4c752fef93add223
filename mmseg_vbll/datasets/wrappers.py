"""Look inside built dataset wrappers. `settings.plain_datasets` does the same for their settings."""

import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch.utils.data import Subset


def unwrap_datasets(dataset: Any) -> list[Any]:
    """Return the datasets inside any nesting of wrappers that repeat, join or mix them. Also takes a list."""
    if isinstance(dataset, list | tuple):
        return [inner for part in dataset for inner in unwrap_datasets(part)]
    inner = getattr(dataset, "datasets", getattr(dataset, "dataset", None))
    # A Subset has fewer images than the dataset inside it.
    return [dataset] if inner is None or isinstance(dataset, Subset) else unwrap_datasets(inner)


def unique_images(dataset: Any) -> Iterator[tuple[Any, int]]:
    """Yield an unwrapped dataset and an index for each image, skipping those that an earlier dataset has."""
    seen: Counter[object] = Counter()
    for part in unwrap_datasets(dataset):
        # Entries of one dataset that share a file may be different tiles of it, so they all count.
        own: Counter[object] = Counter()
        for index in range(len(part)):
            path = part.get_data_info(index).get("img_path") if hasattr(part, "get_data_info") else None
            key = os.path.abspath(path) if isinstance(path, str | os.PathLike) else (id(part), index)
            own[key] += 1
            if own[key] > seen[key]:
                yield part, index
        seen |= own
