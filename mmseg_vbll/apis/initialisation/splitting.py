"""Hold images out for validation, so that copies stay together and later images move none."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmengine import Config

from mmseg_vbll.datasets.folder import holdout_hashes
from mmseg_vbll.datasets.survey import PairStats
from mmseg_vbll.errors import DataError
from mmseg_vbll.io.duplicates import group_copies

DEFAULT_SHARE = 0.2
# Roboflow names the augmented copies of a.jpg a_jpg.rf.HASH.jpg.
_ROBOFLOW = ".rf."


def earlier_holdout(config: Path, root: Path, share: float, seed: int) -> dict[str, Any]:
    """The split of the config that is being replaced, unless that has other data or another seed."""
    # It may be any file at all.
    with suppress(Exception):
        dataset = Config.fromfile(config, import_custom_modules=False).to_dict()["val_dataloader"]["dataset"]
        holdout = {key: value for key, value in dataset["holdout"].items() if key != "part"}
        if root.samefile(dataset["data_root"]) and holdout["seed"] == seed:
            # Configs with no `background` have a share that was fitted to their images.
            is_fitted = share == DEFAULT_SHARE and "background" not in dataset["metainfo"]
            return holdout | ({} if is_fitted else dict(share=share))
    return {}


def _groups(findings: Sequence[PairStats], keys: Sequence[str] = ()) -> list[int]:
    return group_copies([own.thumbnail for own in findings], [own.digest for own in findings], keys)


def choose_holdout(
    findings: Sequence[PairStats], share: float, seed: int, earlier: dict[str, Any]
) -> dict[str, Any]:
    """FolderSegDataset's `holdout`, without its `part`."""
    has_augmented = any(_ROBOFLOW in finding.pair.name for finding in findings)
    new: dict[str, Any] = dict(share=share, seed=seed) | (dict(cut_at=_ROBOFLOW) if has_augmented else {})
    holdout = dict(earlier or new)
    known = {copy: group[0] for group in holdout.pop("copies", ()) for copy in group}

    def age(finding: PairStats) -> tuple[object, ...]:
        name = finding.pair.name
        return name not in known, os.stat(finding.pair.image).st_mtime_ns, len(name), name

    # A group follows its oldest image, which a copy that comes later cannot be.
    ordered = sorted(findings, key=age)
    names = [finding.pair.name for finding in ordered]
    first = _groups(ordered, [name.split(_ROBOFLOW)[0] for name in names])
    alone, groups = holdout_hashes([*names, *known.values()], holdout), defaultdict(list)
    for name, index in zip(names, first, strict=True):
        if alone[name] != alone[original := known.get(names[index], names[index])]:
            groups[original].append(name)
    holdout |= dict(copies=[[name, *sorted(groups[name])] for name in sorted(groups)]) if groups else {}

    hashes = holdout_hashes(names, holdout)
    low, high = (end(names, key=hashes.__getitem__) for end in (min, max))
    if hashes[low] == hashes[high]:
        copied = " and its copies" * (len(names) > 1)
        raise DataError(
            f"{ordered[0].pair.image}{copied} cannot serve for both training and validation. Add images."
        )
    # With so few images that one side would be empty, it gets one. Another share would hold for later images too.
    if hashes[low] >= holdout["share"]:
        holdout["val"] = [low]
    elif hashes[high] < holdout["share"]:
        holdout["train"] = [high]
    return holdout


def copies_in_train(train: Sequence[PairStats], others: Sequence[PairStats]) -> list[PairStats]:
    """The training images that are also scored on. None if that is all of them, which no one does by accident."""
    groups = _groups([*others, *train])[len(others) :]
    copies = [finding for finding, first in zip(train, groups, strict=True) if first < len(others)]
    return copies if len(copies) < len(train) else []
