"""Recognise where a folder keeps its images and masks."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmseg_vbll.errors import DataError, format_list
from mmseg_vbll.io.annotations.drafts import DraftList
from mmseg_vbll.io.listing import Pairing, expand_groups, list_images, pair_files, without_extension

_IMAGES = ("images", "image", "imgs", "img", "img_dir", "jpegimages", "leftimg8bit")
_MASKS = ("masks", "mask", "labels", "label", "annotations", "ann_dir", "segmentationclass", "gtfine", "gt")
_SPLITS = dict(train="train(ing)?", val="(val|valid|validation|dev)", test="test(ing)?")
_SAMPLED_NAMES = 200


@dataclass(frozen=True)
class Folders:
    """A split's two folders, relative to the data's. A `*` stands for each subfolder."""

    images: Path
    masks: Path


@dataclass(frozen=True)
class FolderLayout:
    """The folders of each split, always with 'train', and the suffixes of the images' and masks' names."""

    root: Path
    splits: dict[str, Folders]
    image_ending: str
    mask_ending: str
    #: Whether a subfolder of the training images may have been meant as a test set.
    may_hide_test_set = True

    @property
    def resembles(self) -> str | None:
        """The public dataset whose download is laid out like this, if any."""
        if self.mask_ending == "_gtFine_labelIds":
            return "cityscapes"
        return "camvid" if self.splits["train"].masks.name == "trainannot" else None

    def without_unlabelled_test(self) -> "FolderLayout":
        """Cityscapes and many contests publish test images without their labels."""
        if "test" not in self.splits:
            return self
        test = self.pairing("test")
        if (test.unused or any(pair.masks for pair in test.pairs)) and not self.mask_ending.startswith("_gtFine"):
            return self
        return replace(self, splits={name: folders for name, folders in self.splits.items() if name != "test"})

    def pairing(self, split: str) -> Pairing:
        folders = self.splits[split]
        return pair_files(
            self.root / folders.images, self.root / folders.masks, self.image_ending, self.mask_ending
        )

    def settings(self) -> dict[str, Any]:
        """The arguments that all splits' datasets share."""
        endings = dict(img_suffix=self.image_ending, seg_map_suffix=self.mask_ending)
        settings = dict(type="FolderSegDataset", data_root=str(self.root.resolve()))
        return settings | {name: ending for name, ending in endings.items() if ending}

    def split_settings(self, split: str) -> dict[str, Any]:
        folders = self.splits[split]
        return dict(data_prefix=dict(img_path=folders.images.as_posix(), seg_map_path=folders.masks.as_posix()))

    def summary(self) -> dict[str, str]:
        lines = {split: f"{folders.images} with {folders.masks}" for split, folders in self.splits.items()}
        if self.mask_ending or self.image_ending:
            lines["train"] += f", as NAME{self.image_ending} with NAME{self.mask_ending} (--mask-suffix)"
        if "*" in self.splits["train"].images.parts:
            lines["train"] += ", of all subfolders together. To use one alone, give it as DATA"
        return lines

    def warnings(self, drafts: Sequence[Path]) -> list[str]:
        used = [
            Path(os.path.abspath(folder))
            for split in self.splits.values()
            for group in expand_groups(self.root / split.images, self.root / split.masks).values()
            for folder in group
        ]
        folders = sorted({file.parent for file in list_images(Path(os.path.abspath(self.root)))[0]})
        unused = [folder for folder in folders if not any(map(folder.is_relative_to, [*used, *drafts]))]
        return [f"These folders hold images, and are not used: {format_list(unused)}."] if unused else []


def _child(root: Path, parent: Path, names: Sequence[str], flag: str) -> Path | None:
    """Return the subfolder whose name matches one of the patterns, ignoring case."""
    children = (root / parent).iterdir() if (root / parent).is_dir() else ()
    matches = sorted(
        child.name for child in children if re.fullmatch("|".join(names), child.name, re.I) and child.is_dir()
    )
    if len(matches) > 1:
        raise DataError(f"{root / parent} has both {' and '.join(matches)}. Say which to use with {flag}.")
    return parent / matches[0] if matches else None


class _Finder:
    """Looks for the usual folder names. `images` and `masks` take their place, if given."""

    def __init__(self, root: Path, images: str | None, masks: str | None) -> None:
        self._root, self._given = root, dict(images=images, masks=masks)

    def _kind(self, parent: Path, kind: str) -> Path | None:
        if (given := self._given[kind]) is not None:
            return parent / given if (self._root / parent / given).is_dir() else None
        return _child(self._root, parent, _IMAGES if kind == "images" else _MASKS, f"--{kind} FOLDER")

    def _both(self, parent: Path | None) -> Folders | None:
        images, masks = (parent and self._kind(parent, kind) for kind in self._given)
        return Folders(images, masks) if images and masks else None

    def _split(self, parent: Path, split: str) -> Path | None:
        return _child(self._root, parent, [_SPLITS[split] + r"([_\- ]?(set|data|\d+))?"], "--images and --masks")

    def _beside(self, images: Path | None) -> Folders | None:
        """Find a mask folder next to the images, as CamVid's `trainannot` is next to `train`."""
        endings = ("annot", *(joint + name for joint in "_-" for name in _MASKS))
        masks = images and _child(self._root, Path(), [re.escape(images.name) + end for end in endings], "--masks")
        return Folders(images, masks) if images and masks else None

    def candidates(self) -> Iterator[dict[str, Folders | None]]:
        """Yield the splits for images/train, images, train/images, train with trainannot, and */images."""
        if top := self._both(Path()):
            inner = {split: (self._split(top.images, split), self._split(top.masks, split)) for split in _SPLITS}
            yield {split: Folders(images, masks) for split, (images, masks) in inner.items() if images and masks}
            yield dict(train=top)
        yield {split: self._both(self._split(Path(), split)) for split in _SPLITS}
        yield {split: self._beside(self._split(Path(), split)) for split in _SPLITS}
        groups = [self._both(Path(child.name)) for child in self._root.glob("[!.]*") if not DraftList.read(child)]
        shapes = {(group.images.name, group.masks.name) for group in groups if group}
        if len(shapes) == 1:
            yield dict(train=Folders(*(Path("*", name) for name in shapes.pop())))


def _endings(stems: Sequence[str]) -> list[str]:
    """List candidate name suffixes: the empty one, and then those that are common, such as _mask."""
    counts = Counter(stem[joint.start() :] for stem in stems for joint in re.finditer(r"[_.\- ][^/]", stem))
    # An ending that starts with a number, such as nnU-Net's _0000, counts only if every name has it.
    least = {ending: max(len(stems), 2) if ending[1].isdigit() else len(stems) / 8 for ending in counts}
    return [
        "",
        *sorted(ending for ending, count in counts.items() if count >= least[ending] and "/" not in ending),
    ]


def _name_endings(root: Path, folders: Folders, mask_ending: str | None) -> tuple[str, str]:
    """Return the image suffix and the mask suffix that pair the most files."""
    groups = expand_groups(root / folders.images, root / folders.masks)
    groups = {group: pair for group, pair in groups.items() if not (group and DraftList.read(pair[0].parent))}
    image_stems, mask_stems = (
        [
            without_extension(group + file.relative_to(pair[side]).as_posix())
            for group, pair in groups.items()
            for file in (list_images(pair[side])[0] if pair[side].is_dir() else ())
        ]
        for side in (0, 1)
    )
    same_folder, masks = folders.images == folders.masks, set(mask_stems)
    image_stems = image_stems[:: len(image_stems) // _SAMPLED_NAMES + 1]
    wanted = _endings(mask_stems) if mask_ending is None else [without_extension(mask_ending)]
    # How many images find a mask when the `old` suffix of their name is replaced by the `new`.
    paired = {
        (old, new): sum(stem.endswith(old) and stem.removesuffix(old) + new in masks for stem in image_stems)
        for old, new in itertools.product(_endings(image_stems), wanted)
        if old != new or not (old or same_folder)
    }
    most = max(paired.values(), default=0)
    if not most:
        if not mask_stems and any((root / folders.masks).rglob("*.txt")):
            raise DataError(
                f"{root / folders.masks} holds text files, as YOLO's labels are, but nothing names their classes. "
                f"Put the export's data.yaml or classes.txt in {root}."
            )
        raise DataError(
            f"No file in {root / folders.masks} ({format_list(mask_stems[:2])}) is named like an image in "
            f"{root / folders.images} ({format_list(image_stems[:2])}). Rename each mask as its image; or if they "
            "differ only in an ending, give that with --mask-suffix."
        )
    best = sorted((pair for pair, count in paired.items() if count == most), key=lambda pair: len(pair[0]))
    mask_endings = [new for old, new in best if old == best[0][0]]
    if "_gtFine_labelIds" in mask_endings:
        return best[0][0], "_gtFine_labelIds"
    if len(mask_endings) > 1:
        raise DataError(
            f"{root / folders.masks} has several masks for each image, ending in "
            f"{format_list(map(repr, mask_endings))}. Say which to use with --mask-suffix."
        )
    return best[0]


def mask_folder(root: Path) -> Path | None:
    """Return the training masks' folder below `root`, if it has a usual name and is not empty."""
    found = (splits.get("train") for splits in _Finder(root, None, None).candidates())
    return next((folders.masks for folders in found if folders and any(root.glob(f"{folders.masks}/[!.]*"))), None)


def find_layout(root: Path, images: str | None, masks: str | None, mask_ending: str | None) -> FolderLayout:
    """Detect the layout. `images` and `masks` name the two folders, if their names are unusual."""
    if not root.is_dir():
        raise DataError(f"{root} is not a folder. Give the one that holds the images and the masks.")
    for candidate in _Finder(root, images, masks).candidates():
        splits = {split: folders for split, folders in candidate.items() if folders}
        if "train" in splits:
            return FolderLayout(root, splits, *_name_endings(root, splits["train"], mask_ending))
    children = format_list(sorted(child.name for child in root.iterdir() if child.is_dir())) or "no folders"
    raise DataError(
        f"{root} holds {children}, and no `images` beside `masks`, `labels` or `annotations`. "
        "Nor is it an export of COCO, YOLO, labelme, CVAT or Roboflow. "
        "Name the two folders with --images and --masks."
    )
