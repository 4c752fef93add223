"""For datasets that join several sources: list their parts, give those other classes, and match images."""

import copy
import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from mmseg_vbll.io.listing import Pair

Settings = dict[str, Any]


def parts_of(dataset: Mapping[str, Any]) -> list[Settings]:
    """Return copies of a dataset's own settings and of those that it has `joined`, without classes or pipeline."""
    own = {key: value for key, value in dataset.items() if key not in ("metainfo", "pipeline", "joined")}
    return copy.deepcopy([own, *map(dict, dataset.get("joined", ()))])


def join_parts(parts: Sequence[Settings]) -> Settings:
    """The inverse of `parts_of`."""
    return parts[0] | (dict(joined=list(parts[1:])) if len(parts) > 1 else {})


def relabelled(part: Settings, own: Sequence[str], labels: Sequence[int | None], names: Sequence[str]) -> Settings:
    """Return settings that read a part's `own` classes as these `labels` of the classes `names`. None is void."""
    if list(labels) == list(range(len(names))) and list(own) == list(names):
        return part
    part, places = dict(part), [labels.index(label) if label in labels else None for label in range(len(names))]
    stored = part.get("export_names") or own
    is_by_name = part["type"] == "ExportDataset" and "mask_values" not in part
    if is_by_name or part.get("drafts") or "export_names" in part:
        part["export_names"] = [name if at is None else stored[at] for name, at in zip(names, places, strict=True)]
    if not is_by_name:
        first = int(part.get("reduce_zero_label", False))
        stored = part.get("mask_values") or list(range(first, first + len(own)))
        part["mask_values"] = [None if at is None else stored[at] for at in places]
    if dropped := [stored[at] for at, label in enumerate(labels) if label is None and stored[at] is not None]:
        part["void_values"] = [*part.get("void_values", ()), *dropped]
    return part


def group_by_image(parts: Sequence[Sequence[Pair]]) -> list[list[Pair]]:
    """Group each pair with those of later parts whose image files have the same bytes."""
    if len(parts) == 1:
        return [[pair] for pair in parts[0]]
    sizes = [[pair.image.stat().st_size if pair.image.is_file() else 0 for pair in pairs] for pairs in parts]
    # Only files of one size can be equal, so few need reading.
    parts_with_size = Counter(size for own in sizes for size in set(own) if size)
    groups: list[list[Pair]] = []
    earlier: dict[bytes, list[list[Pair]]] = {}
    for pairs, own_sizes in zip(parts, sizes, strict=True):
        new = defaultdict(list)
        for pair, size in zip(pairs, own_sizes, strict=True):
            digest = hashlib.sha256(pair.image.read_bytes()).digest() if parts_with_size[size] > 1 else b""
            for group in earlier.get(digest, ()):
                group.append(pair)
            if digest not in earlier:
                groups.append([pair])
                new[digest].append(groups[-1])
        earlier |= {digest: found for digest, found in new.items() if digest}
    return groups
