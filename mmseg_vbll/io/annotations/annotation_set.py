"""`AnnotationSet`, which every format's reader returns, and the helpers that the readers share."""

import filecmp
import os
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.annotations.class_names import BACKGROUND, IGNORED, is_background, name_key, tidy_name
from mmseg_vbll.io.annotations.drafts import DRAFTS_FILE, DraftList, Original
from mmseg_vbll.io.annotations.shapes import VOID, ShapeAnnotation
from mmseg_vbll.io.listing import Pair, Pairing, PathIndex, list_images, without_extension
from mmseg_vbll.io.mask_values import Value

_SPLITS = dict(train="train(ing)?", val="e?val(id|idation|uation|set)?|dev", test="test(ing|set)?|h[eo]ldout")
# Files of these kinds hold nothing that an 8-bit picture of them lacks.
_PICTURES = (".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".gif")

#: What may lie where no shape does. The last is void in the images with a point or a line, and else background.
UNDRAWN = ("background", "void", "void-beside-strokes")


@dataclass
class AnnotationSet:
    """What a labelling tool has exported, or a folder of drafts.

    Attributes:
        format: a key of `READERS`.
        root: its folder.
        values: the class name of each mask value, or None for void. Empty if it names no classes.
        sources: the files that the names come from.
        splits: the pairs of 'train', 'val' and 'test'. Images of no stated split are in 'train'.
        by_colour: whether palette masks are read by colour.
        colours: the RGB colour of each class that has one.
        orphans: annotations whose images are absent. They can still serve as `--labels`.
        unlabelled: images that nobody has labelled.
        problems: reasons to doubt the classes or the splits, for which `init` refuses it.
        indices: like `values`, for further values that only masks of one channel may hold.
        stated_names: the name that the annotations give an image, where that is not its pair's.
        originals: for a folder of drafts, what each image was made from.
        background: the class that is the background, if any.
        images: a further folder of its images, if the user has named one.
        stroked: the `name_key`s of the points and lines, in each annotation file that has some.
        filled: those of the other shapes, in a format that has points and lines.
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
    stroked: dict[Path, set[str]] = field(default_factory=dict)
    filled: set[str] = field(default_factory=set)

    @property
    def classes(self) -> list[str]:
        return [name for name in dict.fromkeys(self.values.values()) if name is not None]

    @property
    def pairs(self) -> list[Pair]:
        return [pair for pairs in self.splits.values() for pair in pairs]

    @property
    def has_shapes(self) -> bool:
        return self.format in ("answers", "coco", "labelme", "yolo")

    @property
    def source(self) -> Path:
        """The file or folder to name in a message about the classes."""
        return self.sources[0] if self.sources else self.root

    def add(self, split: str, pair: Pair) -> None:
        self.splits.setdefault(split, []).append(pair)

    def make_pair(self, image: Path, *shapes: ShapeAnnotation) -> Pair:
        """A pair that is named by the image's path from `root`."""
        return Pair(without_extension(Path(os.path.relpath(image, self.root)).as_posix()), image, shapes)

    def stated_name(self, pair: Pair) -> str:
        return self.stated_names.get(pair.image, pair.name)

    def pairing(self, split: str) -> Pairing:
        """The pairs to train on."""
        pairs = list(map(self._training_pair, self.splits[split]))
        if pairs and not any(pair.image.exists() for pair in (*pairs, *self.pairs)):
            advice = "Export them too, or name their folder with --images."
            if self.format == "answers":
                advice = f"If they have moved, run `mmseg-vbll teach NEW_FOLDER --out {self.source.parent}` once."
            raise DataError(f"{self.root} lacks its images. {advice}")
        return Pairing(pairs, [Path(mask) for pair in self.orphans for mask in pair.masks])

    def _contains(self, image: Path) -> bool:
        return any(folder in Path(os.path.normpath(image)).parents for folder in (self.root, self.images))

    def _training_pair(self, pair: Pair) -> Pair:
        """A draft whose image is absent, or only an 8-bit picture, takes its original."""
        original = self.originals.get(pair.image)
        if original and not (original.copied and pair.image.is_file()):
            if os.path.isfile(original.path):
                return replace(pair, image=Path(original.path))
            if not (original.copied or original.path.lower().endswith(_PICTURES)):
                raise DataError(
                    f"{original.path} is gone, and its draft has only an 8-bit picture of it. Put it back, or "
                    f"correct its path in {self.root / DRAFTS_FILE}."
                )
        if not self._contains(pair.image):
            raise DataError(
                f"{next(iter(pair.masks), self.source)} leads out of {self.root}, to {pair.image}. Name the "
                "folder of the images with init's --images, or with the dataset's `images`."
            )
        return pair

    def find_images_in(self, folder: Path) -> None:
        """Take from `folder` the images that are absent, or that lie outside `root`."""
        self.images, index = folder, PathIndex(list_images(folder)[0])
        stands_for: dict[Path, Path] = {}

        def relocated(pair: Pair, split: str) -> Pair:
            matches = [] if self._contains(pair.image) and pair.image.is_file() else index.find(pair.image)
            matches = [image for image in matches if split_of(image.relative_to(folder)) == split] or matches
            if len(matches) > 1 or (matches and stands_for.setdefault(matches[0], pair.image) != pair.image):
                raise DataError(
                    f"{pair.image} cannot be told by its name from another image, in {folder}. Rename one of "
                    "them, with its labels."
                )
            return replace(pair, image=matches[0]) if matches else pair

        self.splits = {split: [relocated(pair, split) for pair in pairs] for split, pairs in self.splits.items()}
        # What VOC's lists leave out stays out.
        for orphan in [] if self.format == "voc" and self.splits else list(self.orphans):
            split = split_of(Path(orphan.name).parent)
            if (pair := relocated(orphan, split)) is not orphan:
                self.add(split, pair)
                self.orphans.remove(orphan)
        used = {pair.image for pair in self.pairs}
        self.unlabelled = [image for image in self.unlabelled if image not in used]

    def likely_undrawn(self, alone: bool) -> str:
        """The one of `UNDRAWN` that the shapes suggest. `alone`, lines of one class are things like cracks."""
        stroked = set[str]().union(*self.stroked.values()) - {name_key(IGNORED)}
        if self.originals or not stroked:
            return "background"
        if not self.filled - {name_key(IGNORED)}:
            return "background" if alone and len(stroked) == 1 else "void"
        return "void-beside-strokes" if stroked & {BACKGROUND, *self.filled} else "background"

    def set_undrawn(self, undrawn: str) -> None:
        """Apply one of `UNDRAWN` to the shapes."""

        def marked(mask: Path | ShapeAnnotation) -> Path | ShapeAnnotation:
            if isinstance(mask, Path):
                return mask
            return replace(mask, partial=undrawn == "void" or mask.path in self.stroked)

        if undrawn != "background":
            for pairs in self.splits.values():
                pairs[:] = [replace(pair, masks=tuple(map(marked, pair.masks))) for pair in pairs]

    def merge_spellings(self, distinct: Collection[str]) -> None:
        """Make one class of `weed` and `Weed`, under the first, unless both are among the `distinct` names."""
        first = {name_key(name): tidy_name(name) for name in reversed(self.classes)}
        kept = set(map(tidy_name, distinct))
        merged = {
            name: tidy_name(name) if tidy_name(name) in kept else first[name_key(name)] for name in self.classes
        }
        self.values = {value: name and merged[name] for value, name in self.values.items()}
        self.colours = {merged.get(name, name): colour for name, colour in reversed(self.colours.items())}
        self.background = next(filter(is_background, self.classes), None)

    def apply_draft_list(self, drafts: DraftList) -> None:
        """Give a folder of drafts its originals, and the model's classes in their order and spelling."""
        classes = list(drafts.classes)
        named_background = next(filter(is_background, classes), None)
        background = named_background if drafts.background is None else classes[drafts.background]
        spelling = {tidy_name(name): name for name in classes} | {self.background or BACKGROUND: background}
        order: dict[str | None, int] = {name: index for index, name in enumerate(classes)}
        entries = [(value, name and spelling.get(name, name)) for value, name in self.values.items()]
        self.values = dict(sorted(entries, key=lambda entry: order.get(entry[1], len(order))))
        self.colours |= drafts.classes
        self.background = background
        for pair in (*self.pairs, *self.orphans):
            if original := drafts.originals.get(self.stated_name(pair)):
                self.originals[pair.image] = original
        if self.format == "labelme":
            # Its folders are those of the run's inputs, and no splits.
            self.splits = dict(train=self.pairs)


def split_of(path: Path | str) -> str:
    """The split that a relative path names, such as annotations/instances_val2017.json. By default 'train'."""
    for word in re.findall("[a-z]+", str(path).lower()):
        for split, pattern in _SPLITS.items():
            if re.fullmatch(pattern, word):
                return split
    return "train"


def resolve_image(stated: Path, namesakes: Sequence[Path]) -> Path | None:
    """The file at an annotation's path, or its exact copy among the `namesakes`. None if there is no such file."""
    stated = Path(os.path.normpath(stated))
    if not os.path.isfile(stated):
        return None
    copies = (image for image in namesakes if image.is_file() and filecmp.cmp(image, stated, shallow=False))
    return stated if stated in namesakes else next(copies, stated)


def number_classes(names: Iterable[str], source: object) -> tuple[dict[str, int], dict[Value, str | None]]:
    """Choose the mask value with which each name's shapes are drawn. Returns those, and `AnnotationSet.values`."""
    value_by_name: dict[str, int] = {}
    values: dict[Value, str | None] = {0: BACKGROUND}
    for name in dict.fromkeys(names):
        if name == IGNORED or is_background(name):
            value_by_name[name] = VOID if name == IGNORED else 0
        else:
            value_by_name[name] = len(values)
            values[len(values)] = name
    if len(values) > VOID:
        raise DataError(f"{source} has {len(values) - 1:,} classes, and the most is {VOID - 1}. Export fewer.")
    return value_by_name, values | {VOID: None}
