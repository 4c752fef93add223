"""The record that every format's reader gives."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from mmseg_vbll.errors import DataError
from mmseg_vbll.files.annotations.draft_list import DraftList, Original
from mmseg_vbll.files.annotations.drawing import VOID
from mmseg_vbll.files.annotations.names import BACKGROUND, is_background, is_ignored
from mmseg_vbll.files.listing import Pair, Pairing
from mmseg_vbll.files.masks import Value

_SPLITS = dict(train="train(ing)?", val="val|valid|validation|dev", test="test(ing)?")


@dataclass
class Export:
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
        warnings: what was left out or assumed.
        indices: like `values`, for further values that only masks of one channel may hold.
        stated_names: the name that the annotations give an image, where that is not its pair's.
        originals: for a folder of drafts, what each image was made from.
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
    warnings: list[str] = field(default_factory=list)
    indices: dict[Value, str | None] = field(default_factory=dict)
    stated_names: dict[Path, str] = field(default_factory=dict)
    originals: dict[Path, Original] = field(default_factory=dict)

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

    def _needed_originals(self) -> dict[Path, Path]:
        """The original of each draft whose image is absent, or only an 8-bit picture."""
        pairs = self.originals.items()
        return {image: Path(own.path) for image, own in pairs if not (own.copied and image.is_file())}

    def pairing(self, split: str) -> Pairing:
        """The pairs to train on."""
        better = {image: path for image, path in self._needed_originals().items() if path.is_file()}
        pairs = [replace(pair, image=better.get(pair.image, pair.image)) for pair in self.splits[split]]
        return Pairing(pairs, [Path(mask) for pair in self.orphans for mask in pair.masks])

    def restore(self, drafts: DraftList) -> None:
        """Give a folder of drafts its originals, and the model's classes in their order and spelling."""
        background = next(filter(is_background, drafts.classes), None)
        spelling = {name.strip(): name for name in drafts.classes} | {BACKGROUND: background}
        places: dict[str | None, int] = {name: place for place, name in enumerate(drafts.classes)}
        named = [(value, name and spelling.get(name, name)) for value, name in self.values.items()]
        self.values = dict(sorted(named, key=lambda entry: places.get(entry[1], len(places))))
        self.colours |= drafts.classes
        for pair in (*self.pairs, *self.orphans):
            if original := drafts.originals.get(self.name_of(pair)):
                self.originals[pair.image] = original
        if self.format == "labelme":
            # Its folders are those of the run's inputs, and no splits.
            self.splits = dict(train=self.pairs)
        if gone := [path for path in self._needed_originals().values() if not path.is_file()]:
            self.warnings.append(
                f"Pictures stand in for originals that are gone: {gone[0]} and {len(gone) - 1} more."
            )

    def add(self, split: str, pair: Pair) -> None:
        self.splits.setdefault(split, []).append(pair)


def split_of(path: Path | str) -> str:
    """The split that a relative path names, such as annotations/instances_val2017.json. By default 'train'."""
    for word in re.findall("[a-z]+", str(path).lower()):
        for split, pattern in _SPLITS.items():
            if re.fullmatch(pattern, word):
                return split
    return "train"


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
