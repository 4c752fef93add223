"""Hold images out for validation, so that copies stay together and later images move none."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmengine import Config

from mmseg_vbll.datasets.duplicates import find_duplicates, group_copies
from mmseg_vbll.datasets.folder import holdout_hashes
from mmseg_vbll.datasets.survey import Finding
from mmseg_vbll.errors import DataError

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
            return holdout | ({} if share == DEFAULT_SHARE else dict(share=share))
    return {}


def choose_holdout(
    findings: Sequence[Finding], share: float, seed: int, earlier: dict[str, Any]
) -> dict[str, Any]:
    """FolderSegDataset's `holdout`, without its `part`."""
    has_augmented = any(_ROBOFLOW in finding.pair.name for finding in findings)
    new: dict[str, Any] = dict(share=share, seed=seed) | (dict(cut_at=_ROBOFLOW) if has_augmented else {})
    holdout = dict(earlier or new)
    known = {copy: group[0] for group in holdout.pop("copies", ()) for copy in group}

    def age(finding: Finding) -> tuple[object, ...]:
        name = finding.pair.name
        return name not in known, os.stat(finding.pair.image).st_mtime_ns, len(name), name

    # A group follows its oldest image, which a copy that comes later cannot be.
    ordered = sorted(findings, key=age)
    names = [finding.pair.name for finding in ordered]
    first = group_copies([finding.thumbnail for finding in ordered], [name.split(_ROBOFLOW)[0] for name in names])
    alone, groups = holdout_hashes([*names, *known.values()], holdout), defaultdict(list)
    for name, index in zip(names, first, strict=True):
        if alone[name] != alone[original := known.get(names[index], names[index])]:
            groups[original].append(name)
    holdout |= dict(copies=[[name, *sorted(groups[name])] for name in sorted(groups)]) if groups else {}

    hashes = sorted({*holdout_hashes(names, holdout).values()})
    if len(hashes) < 2:
        copied = " and its copies" * (len(names) > 1)
        raise DataError(
            f"{ordered[0].pair.image}{copied} cannot serve for both training and validation. Add images."
        )
    if not hashes[0] < holdout["share"] <= hashes[-1]:
        # So few images that one side would be empty. It gets one.
        low, high = hashes[:2] if holdout["share"] <= hashes[0] else hashes[-2:]
        shares = (round((low + high) / 2, digits) for digits in range(1, 17))
        holdout["share"] = next(share for share in shares if low < share < high)
    return holdout


def copies_in_train(train: Sequence[Finding], others: Sequence[Finding]) -> list[Finding]:
    """The training images that are also scored on. None if that is all of them, which no one does by accident."""
    own, other = ({f.pair.image: f.thumbnail for f in some if f.thumbnail is not None} for some in (train, others))
    copies = dict(find_duplicates(own, other))
    return [finding for finding in train if finding.pair.image in copies] if len(copies) < len(train) else []
