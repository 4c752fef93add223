"""The record that every format's reader gives."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from mmseg_vbll.errors import DataError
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

    def pairing(self, split: str) -> Pairing:
        return Pairing(self.splits[split], [Path(mask) for pair in self.orphans for mask in pair.masks])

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
