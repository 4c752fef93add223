"""Hold images out of training, so that copies stay together and later images move none."""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine import Config

from mmseg_vbll.apis.initialisation.options import DEFAULT_VAL_SHARE, InitOptions
from mmseg_vbll.datasets.folder import holdout_hashes
from mmseg_vbll.datasets.joined import parts_of
from mmseg_vbll.datasets.scan import PairStats
from mmseg_vbll.errors import DataError, format_list
from mmseg_vbll.io.duplicates import group_copies
from mmseg_vbll.io.listing import Pair, Pairing

# Roboflow names the augmented copies of a.jpg a_jpg.rf.HASH.jpg.
_ROBOFLOW = ".rf."
# Test tubes and test strips are things to segment. Any other `test_x` may be the test set from x.
_HELD_OUT = (
    r"(?<![a-z])(val|valid|validation|test(?! (tube|strip)s?(?![a-z]))(s|ing)?|eval|evaluation|h[eo]ld ?out)"
    r"(set|data)?(?![a-z])"
)


SPLITS = ("train", "val", "test")


@dataclass
class Part:
    """The images that one source gives to one split: a dataset's settings, and the pairs that they select."""

    split: str
    settings: dict[str, Any]
    scanned: list[PairStats]

    def exclude(self, unwanted: Sequence[PairStats]) -> None:
        if names := {stats.pair.file_name for stats in unwanted}:
            self.settings = self.settings | dict(exclude=sorted({*self.settings.get("exclude", ()), *names}))
            self.scanned = [stats for stats in self.scanned if stats.pair.file_name not in names]

    def give_up(self, moved: Sequence[PairStats], split: str) -> "Part":
        """Move some images to a new part, of another split."""
        settings = {key: value for key, value in self.settings.items() if key not in ("holdout", "exclude")}
        self.exclude(moved)
        return Part(split, settings | dict(only=sorted(stats.pair.file_name for stats in moved)), list(moved))


def scanned_in(parts: Iterable[Part], *splits: str) -> list[PairStats]:
    return [stats for part in parts if part.split in splits for stats in part.scanned]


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


def first_copies(scanned: Sequence[PairStats], keys: Sequence[str] = ()) -> list[int]:
    return group_copies([stats.thumbnail for stats in scanned], [stats.digest for stats in scanned], keys)


def drop_copies(parts: Sequence[Part]) -> list[str]:
    """Exclude one source's training images that are also scored on, and return their names."""
    train, scored = parts[0], scanned_in(parts, "val", "test")
    firsts = first_copies([*scored, *train.scanned])[len(scored) :]
    copies = [stats for stats, first in zip(train.scanned, firsts, strict=True) if first < len(scored)]
    # No one scores on all of the training images by accident.
    copies = copies if len(copies) < len(train.scanned) else []
    train.exclude(copies)
    return sorted({stats.pair.file_name for stats in copies})


def _earlier_holdout(root: Path, options: InitOptions) -> dict[str, Any]:
    """Return the holdout of the config that is being replaced, unless that has other data or another seed."""
    with suppress(Exception):  # It may be any file at all.
        cfg = Config.fromfile(options.out, import_custom_modules=False).to_dict()
        dataset = cfg["val_dataloader"]["dataset"]
        part = next(part for part in parts_of(dataset) if "holdout" in part and root.samefile(part["data_root"]))
        holdout = {key: value for key, value in part["holdout"].items() if key != "part"}
        if holdout["seed"] == options.seed:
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
    firsts = first_copies(ordered, [name.split(_ROBOFLOW)[0] for name in names])
    hashes, groups = holdout_hashes([*names, *originals.values()], holdout), defaultdict(list)
    for name, first in zip(names, firsts, strict=True):
        original = originals.get(names[first], names[first])
        if hashes[name] != hashes[original]:
            groups[original].append(name)
    if groups:
        holdout["copies"] = [[original, *sorted(groups[original])] for original in sorted(groups)]
    return holdout, ordered


def _nearest_count(groups: Sequence[list[str]], wanted: int) -> list[list[str]]:
    """Take each group in turn if that brings the number of names nearer to the `wanted` one."""
    taken, count = [], 0
    for group in groups:
        if abs(count + len(group) - wanted) < abs(count - wanted):
            taken.append(group)
            count += len(group)
    return taken


def hold_out(train: Part, unsuited: Collection[Pair], options: InitOptions, exact: bool) -> Part:
    """Move some of a part's images to a new 'val' part. The `unsuited` go only if all are that.

    A hash holds out anything from 1 to 8 of 20 images. With `exact`, names are pinned to make it the share.
    """
    new: dict[str, Any] = dict(share=options.val_share, seed=options.seed)
    if any(_ROBOFLOW in stats.pair.name for stats in train.scanned):
        new["cut_at"] = _ROBOFLOW
    earlier = _earlier_holdout(Path(train.settings["data_root"]), options)
    holdout, ordered = _with_copies(earlier or new, train.scanned)

    names = [stats.pair.name for stats in ordered]
    # Pinned names all hash alike, so groups are told apart without the pins.
    unpinned = holdout_hashes(names, holdout | dict(val=(), train=()))
    hashes, by_hash = holdout_hashes(names, holdout), defaultdict(list)
    for name in sorted(names, key=hashes.__getitem__):
        by_hash[unpinned[name]].append(name)
    groups = list(by_hash.values())
    if len(groups) == 1:
        copies = " and its copies" if len(names) > 1 else ""
        raise DataError(
            f"{ordered[0].pair.image}{copies} cannot serve for both training and validation. Add images."
        )
    suited = {stats.pair.name for stats in ordered if stats.pair not in unsuited}
    candidates = [group for group in groups if suited.intersection(group)] or groups
    held = [group for group in candidates if hashes[group[0]] < holdout["share"]]
    if exact and not earlier:
        held = _nearest_count(candidates, round(holdout["share"] * sum(map(len, candidates))))
    # With so few images that one side would be empty, it gets one. Another share would hold for later images too.
    held = held[: len(groups) - 1] or candidates[:1]
    held_names = {name for group in held for name in group}
    for name in (group[0] for group in groups):
        if (name in held_names) != (hashes[name] < holdout["share"]):
            side, other = ("val", "train") if name in held_names else ("train", "val")
            holdout[side] = [*holdout.get(side, ()), name]
            if name in holdout.get(other, ()):
                holdout[other] = [pinned for pinned in holdout[other] if pinned != name]

    scanned = [stats for stats in train.scanned if stats.pair.name in held_names]
    val = Part("val", train.settings | dict(holdout=dict(part="val") | holdout), scanned)
    train.settings = train.settings | dict(holdout=dict(part="train") | holdout)
    train.scanned = [stats for stats in train.scanned if stats.pair.name not in held_names]
    return val
