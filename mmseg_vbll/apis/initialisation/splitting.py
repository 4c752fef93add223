"""Hold images out of training, so that copies stay together and later images move none."""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mmengine import Config

from mmseg_vbll.apis.initialisation.options import DEFAULT_VAL_SHARE, InitOptions
from mmseg_vbll.datasets.folder import holdout_hashes
from mmseg_vbll.datasets.scan import PairStats
from mmseg_vbll.errors import DataError, format_list
from mmseg_vbll.io.duplicates import group_copies
from mmseg_vbll.io.listing import Pairing

# Roboflow names the augmented copies of a.jpg a_jpg.rf.HASH.jpg.
_ROBOFLOW = ".rf."
# Test tubes and test strips are things to segment. Any other `test_x` may be the test set from x.
_HELD_OUT = (
    r"(?<![a-z])(val|valid|validation|test(?! (tube|strip)s?(?![a-z]))(s|ing)?|eval|evaluation|h[eo]ld ?out)"
    r"(set|data)?(?![a-z])"
)


@dataclass
class SplitData:
    """The files of 'train', 'val' or 'test'.

    Attributes:
        pairing: all of them, excluded ones too.
        scanned: the pairs that are used.
        excluded: the others, as the dataset's `exclude` names them.
        drafts: the folders of drafts among them, relative to the data's.
    """

    pairing: Pairing
    scanned: list[PairStats]
    excluded: list[str] = field(default_factory=list)
    drafts: list[str] = field(default_factory=list)

    def exclude(self, names: Sequence[str]) -> None:
        self.excluded += names
        unwanted = set(names)
        self.scanned = [stats for stats in self.scanned if stats.pair.file_name not in unwanted]


def check_no_test_folder(root: Path, train: Pairing, allowed: Sequence[str]) -> None:
    """Ask about a folder among the training images whose name suggests that it was to be held out."""
    folders = {folder for pair in train.pairs for folder in pair.name.split("/")[:-1]}
    folders -= {Path(folder).name for folder in allowed}
    words = {folder: re.sub(r"(?<=[a-z])(?=[A-Z])|[_-]", " ", folder).lower() for folder in sorted(folders)}
    if doubtful := [folder for folder, text in words.items() if re.search(_HELD_OUT, text)]:
        raise DataError(
            f"{root} has {format_list(doubtful)} among its training images, which may be a test set. To hold it "
            "out, arrange the data in folders named train, val and test, or move it away. To train on it, add "
            f"--train-on {shlex.join(doubtful)}."
        )


def _first_copies(scanned: Sequence[PairStats], keys: Sequence[str] = ()) -> list[int]:
    return group_copies([stats.thumbnail for stats in scanned], [stats.digest for stats in scanned], keys)


def drop_copies(splits: dict[str, SplitData]) -> list[str]:
    """Exclude the training images that are also scored on, and return their names."""
    train = splits["train"].scanned
    scored = [stats for name in ("val", "test") if name in splits for stats in splits[name].scanned]
    firsts = _first_copies([*scored, *train])[len(scored) :]
    copies = [stats.pair.file_name for stats, first in zip(train, firsts, strict=True) if first < len(scored)]
    # No one scores on all of the training images by accident.
    names = sorted(set(copies)) if len(copies) < len(train) else []
    splits["train"].exclude(names)
    return names


def _earlier_holdout(root: Path, options: InitOptions) -> dict[str, Any]:
    """Return the holdout of the config that is being replaced, unless that has other data or another seed."""
    with suppress(Exception):  # It may be any file at all.
        cfg = Config.fromfile(options.out, import_custom_modules=False).to_dict()
        dataset = cfg["val_dataloader"]["dataset"]
        holdout = {key: value for key, value in dataset["holdout"].items() if key != "part"}
        if root.samefile(dataset["data_root"]) and holdout["seed"] == options.seed:
            # Configs with no `background` have a share that was fitted to their images.
            is_fitted = options.val_share == DEFAULT_VAL_SHARE and "background" not in dataset["metainfo"]
            return holdout if is_fitted else holdout | dict(share=options.val_share)
    return {}


def _with_copies(holdout: dict[str, Any], scanned: Sequence[PairStats]) -> tuple[dict[str, Any], list[PairStats]]:
    """Return the holdout with `copies` for these images, and the images from oldest to newest."""
    originals = {copy: group[0] for group in holdout.get("copies", ()) for copy in group}
    holdout = {key: value for key, value in holdout.items() if key != "copies"}

    def age(stats: PairStats) -> tuple[object, ...]:
        name = stats.pair.name
        return name not in originals, os.stat(stats.pair.image).st_mtime_ns, len(name), name

    # A group follows its oldest image, which a copy that comes later cannot be.
    ordered = sorted(scanned, key=age)
    names = [stats.pair.name for stats in ordered]
    firsts = _first_copies(ordered, [name.split(_ROBOFLOW)[0] for name in names])
    hashes, groups = holdout_hashes([*names, *originals.values()], holdout), defaultdict(list)
    for name, first in zip(names, firsts, strict=True):
        original = originals.get(names[first], names[first])
        if hashes[name] != hashes[original]:
            groups[original].append(name)
    if groups:
        holdout["copies"] = [[original, *sorted(groups[original])] for original in sorted(groups)]
    return holdout, ordered


def hold_out(splits: dict[str, SplitData], root: Path, options: InitOptions) -> dict[str, Any]:
    """Move some training images to a new 'val' split. Returns FolderSegDataset's `holdout`, without its `part`."""
    train = splits["train"]
    new: dict[str, Any] = dict(share=options.val_share, seed=options.seed)
    if any(_ROBOFLOW in stats.pair.name for stats in train.scanned):
        new["cut_at"] = _ROBOFLOW
    holdout, ordered = _with_copies(_earlier_holdout(root, options) or new, train.scanned)

    names = [stats.pair.name for stats in ordered]
    hashes = holdout_hashes(names, holdout)
    lowest, highest = min(names, key=hashes.__getitem__), max(names, key=hashes.__getitem__)
    if hashes[lowest] == hashes[highest]:
        copies = " and its copies" if len(names) > 1 else ""
        raise DataError(
            f"{ordered[0].pair.image}{copies} cannot serve for both training and validation. Add images."
        )
    # With so few images that one side would be empty, it gets one. Another share would hold for later images too.
    if hashes[lowest] >= holdout["share"]:
        holdout["val"] = [lowest]
    elif hashes[highest] < holdout["share"]:
        holdout["train"] = [highest]

    held = {name for name, value in holdout_hashes(names, holdout).items() if value < holdout["share"]}
    pairing = replace(train.pairing, unused=[], skipped=0)
    splits["val"] = SplitData(pairing, [stats for stats in train.scanned if stats.pair.name in held])
    train.scanned = [stats for stats in train.scanned if stats.pair.name not in held]
    return holdout
