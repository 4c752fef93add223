"""The record that every format's reader gives."""

import filecmp
import os
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.annotations.class_files import first_bad_name
from mmseg_vbll.io.annotations.draft_list import FILE_NAME, DraftList, Original
from mmseg_vbll.io.annotations.drawing import VOID
from mmseg_vbll.io.annotations.names import BACKGROUND, is_background, is_ignored, name_key, tidy
from mmseg_vbll.io.listing import Pair, Pairing, PathIndex, list_images
from mmseg_vbll.io.masks import Value

_SPLITS = dict(train="train(ing)?", val="e?val(id|idation|uation|set)?|dev", test="test(ing|set)?|h[eo]ldout")
# Files of these kinds hold nothing that an 8-bit picture of them lacks.
_PICTURES = (".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".gif")


@dataclass
class AnnotationSet:
    """What a labelling tool has exported.

    Attributes:
        format: a key of `READERS`.
        root: its folder.
        values: the class name of each mask value, or None for void. Empty if the export names no classes.
        sources: the files that the names come from.
        splits: the pairs of 'train', 'val' and 'test'. Images of no stated split are in 'train'.
        by_colour: whether palette masks are read by colour.
        colours: the RGB colour of each class that has one.
        orphans: annotations whose images are not in the export. They can still serve as `--labels`.
        unlabelled: images that nobody has labelled.
        problems: reasons to doubt the classes or the splits, for which `init` refuses the export.
        indices: like `values`, for further values that only masks of one channel may hold.
        stated_names: the name that the annotations give an image, where that is not its pair's.
        originals: for a folder of drafts, what each image was made from.
        background: the class that is the background, if any.
        images: a further folder of its images, if the user has named one.
    """

    format: str
    root: Path
    values: dict[Value, str | None]
    sources: list[Path]
    splits: dict[str, list[Pair]] = field(default_factory=dict)
    by_colour: bool = False
    colours: dict[str, tuple[int, ...]] = field(default_factory=dict)
    orphans: list[Pair] = field(default_factory=list)
    unlabelled: list[Path] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    indices: dict[Value, str | None] = field(default_factory=dict)
    stated_names: dict[Path, str] = field(default_factory=dict)
    originals: dict[Path, Original] = field(default_factory=dict)
    background: str | None = None
    images: Path | None = None

    @property
    def classes(self) -> list[str]:
        return [name for name in dict.fromkeys(self.values.values()) if name is not None]

    @property
    def pairs(self) -> list[Pair]:
        return [pair for pairs in self.splits.values() for pair in pairs]

    @property
    def has_shapes(self) -> bool:
        return self.format in ("coco", "labelme", "yolo")

    @property
    def source(self) -> Path:
        """What to name in a message about the classes."""
        return self.sources[0] if self.sources else self.root

    def name_of(self, pair: Pair) -> str:
        return self.stated_names.get(pair.image, pair.name)

    def _holds(self, image: Path) -> bool:
        return any(folder in Path(os.path.normpath(image)).parents for folder in (self.root, self.images))

    def _to_train_on(self, pair: Pair) -> Pair:
        """A draft whose image is absent, or only an 8-bit picture, takes its original."""
        own = self.originals.get(pair.image)
        if own and not (own.copied and pair.image.is_file()):
            if os.path.isfile(own.path):
                return replace(pair, image=Path(own.path))
            if not (own.copied or own.path.lower().endswith(_PICTURES)):
                raise DataError(
                    f"{own.path} is gone, and its draft has only an 8-bit picture of it. Put it back, or correct "
                    f"its path in {self.root / FILE_NAME}."
                )
        if not self._holds(pair.image):
            raise DataError(
                f"{next(iter(pair.masks), self.source)} leads out of {self.root}, to {pair.image}. Name the "
                "folder of the images with init's --images, or with the dataset's `images`."
            )
        return pair

    def pairing(self, split: str) -> Pairing:
        """The pairs to train on."""
        pairs = list(map(self._to_train_on, self.splits[split]))
        if not any(pair.image.exists() for pair in (*pairs, *self.pairs)):
            raise DataError(f"{self.root} lacks its images. Export them too, or name their folder with --images.")
        return Pairing(pairs, [Path(mask) for pair in self.orphans for mask in pair.masks])

    def take_images(self, folder: Path) -> None:
        """Find in `folder` the images that the export lacks, or that lie outside it."""
        self.images, index = folder, PathIndex(list_images(folder)[0])
        named: dict[Path, Path] = {}

        def placed(pair: Pair, split: str) -> Pair:
            found = [] if self._holds(pair.image) and pair.image.is_file() else index.find(pair.image)
            found = [image for image in found if split_of(image.relative_to(folder)) == split] or found
            if len(found) > 1 or (found and named.setdefault(found[0], pair.image) != pair.image):
                raise DataError(
                    f"{pair.image} cannot be told by its name from another image, in {folder}. Rename one of "
                    "them, with its labels."
                )
            return replace(pair, image=found[0]) if found else pair

        self.splits = {split: [placed(pair, split) for pair in pairs] for split, pairs in self.splits.items()}
        # What VOC's lists leave out stays out.
        for pair in [] if self.format == "voc" and self.splits else list(self.orphans):
            split = split_of(Path(pair.name).parent)
            if (own := placed(pair, split)) is not pair:
                self.add(split, own)
                self.orphans.remove(pair)
        used = {pair.image for pair in self.pairs}
        self.unlabelled = [image for image in self.unlabelled if image not in used]

    def join_spellings(self, distinct: Collection[str]) -> None:
        """Make one class of `weed` and `Weed`, under the first, unless both are among the `distinct` names."""
        first, kept = {name_key(name): tidy(name) for name in reversed(self.classes)}, {*map(tidy, distinct)}
        own = {name: tidy(name) if tidy(name) in kept else first[name_key(name)] for name in self.classes}
        self.values = {value: name and own[name] for value, name in self.values.items()}
        self.colours = {own.get(name, name): colour for name, colour in reversed(self.colours.items())}
        self.background = next(filter(is_background, self.classes), None)

    def restore(self, drafts: DraftList) -> None:
        """Give a folder of drafts its originals, and the model's classes in their order and spelling."""
        classes = list(drafts.classes)
        background = next(filter(is_background, classes), None)
        background = background if drafts.background is None else classes[drafts.background]
        spelling = {tidy(name): name for name in classes} | {self.background or BACKGROUND: background}
        places: dict[str | None, int] = {name: place for place, name in enumerate(classes)}
        named = [(value, name and spelling.get(name, name)) for value, name in self.values.items()]
        self.values = dict(sorted(named, key=lambda entry: places.get(entry[1], len(places))))
        self.colours |= drafts.classes
        self.background = background
        for pair in (*self.pairs, *self.orphans):
            if original := drafts.originals.get(self.name_of(pair)):
                self.originals[pair.image] = original
        if self.format == "labelme":
            # Its folders are those of the run's inputs, and no splits.
            self.splits = dict(train=self.pairs)

    def add(self, split: str, pair: Pair) -> None:
        self.splits.setdefault(split, []).append(pair)


def split_of(path: Path | str) -> str:
    """The split that a relative path names, such as annotations/instances_val2017.json. By default 'train'."""
    for word in re.findall("[a-z]+", str(path).lower()):
        for split, pattern in _SPLITS.items():
            if re.fullmatch(pattern, word):
                return split
    return "train"


def image_named(stated: Path, alike: Sequence[Path]) -> Path | None:
    """The file that an annotation's path leads to, unless the export has a copy among its images of that name."""
    stated = Path(os.path.normpath(stated))
    if not os.path.isfile(stated):
        return None
    copies = (image for image in alike if image.is_file() and filecmp.cmp(image, stated, shallow=False))
    return stated if stated in alike else next(copies, stated)


def class_name(given: object, source: object) -> str:
    """A name from JSON or YAML, where it may be a number, or null."""
    name = tidy(str(given)) if isinstance(given, str | int | float) else ""
    if first_bad_name([name]) is not None:
        what = f"the class name {name!r}, which is unprintable" if name else "a class with an empty or null name"
        raise DataError(f"{source} has {what}. Give it a name of one line.")
    return name


def number_classes(names: Iterable[str], source: object) -> tuple[dict[str, int], dict[Value, str | None]]:
    """Choose the value to draw for each name. Returns those, and `Export.values`."""
    drawn: dict[str, int] = {}
    values: dict[Value, str | None] = {0: BACKGROUND}
    for name in dict.fromkeys(names):
        if is_ignored(name) or is_background(name):
            drawn[name] = VOID if is_ignored(name) else 0
        else:
            drawn[name] = len(values)
            values[len(values)] = name
    if len(values) > VOID:
        raise DataError(f"{source} has {len(values) - 1:,} classes, and the most is {VOID - 1}. Export fewer.")
    return drawn, values | {VOID: None}
