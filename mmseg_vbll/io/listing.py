"""Find the image files in a folder, and pair them with masks."""

import json
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mmseg_vbll.io.annotations.shapes import ShapeAnnotation

#: How the picture that `init` writes beside a config ends. It is never taken for data.
CONTACT_SHEET = ".contact-sheet.jpg"
SUFFIXES = (".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")

#: The `format` in a run's run.json, and the subfolders that a run writes. A search for inputs skips those.
FORMAT = "mmseg-vbll-outputs"
FOLDERS = ("labels", "maps", "panels", "review", "records", "plots")
#: A run's predicted objects, which must not pass for labels.
OBJECTS_COCO = "objects.json"
#: Where a run keeps the files that a user has changed.
EDITS = "your_edits"


def read_run(folder: Path) -> dict[str, Any]:
    """The folder's run.json, or {} if it has none that we wrote."""
    try:
        run = json.loads((folder / "run.json").read_bytes())
        return run if run["format"] == FORMAT else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def list_files(root: Path) -> list[Path]:
    """Search recursively, skipping hidden folders and earlier runs' outputs."""
    files: list[Path] = []
    visited = set()

    def raise_error(error: OSError) -> None:
        raise error

    for folder, subfolders, names in os.walk(root, onerror=raise_error, followlinks=True):
        # A link may lead back to a folder above it.
        if os.path.realpath(folder) in visited:
            subfolders.clear()
            continue
        visited.add(os.path.realpath(folder))
        skipped = (*FOLDERS, EDITS, OBJECTS_COCO) if "run.json" in names and read_run(Path(folder)) else ()
        subfolders[:] = sorted(name for name in subfolders if name not in skipped and not name.startswith("."))
        files += [Path(folder, name) for name in sorted(names) if name not in skipped]
    return files


def is_image(file: Path) -> bool:
    return file.suffix.lower() in SUFFIXES and not (file.name.startswith(".") or file.name.endswith(CONTACT_SHEET))


def list_images(root: Path) -> tuple[list[Path], int]:
    """The images among `list_files`, and the number of other files."""
    files = list_files(root)
    images = list(filter(is_image, files))
    return images, len(files) - len(images)


def without_extension(name: str) -> str:
    """Strip an image suffix, and normalise to NFC, since macOS writes é as two characters."""
    name = unicodedata.normalize("NFC", name)
    return name[: name.rindex(".")] if name.lower().endswith(SUFFIXES) else name


def _tails(path: Path | str) -> list[str]:
    """The ends of a path without its extension, longest first: a/b/c, b/c and c."""
    parts = without_extension(Path(path).as_posix()).split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


class PathIndex:
    """Looks up images by the ends of their paths, whatever their extensions."""

    def __init__(self, images: Iterable[Path]) -> None:
        self._by_tail = defaultdict(list)
        for image in images:
            for tail in _tails(image):
                self._by_tail[tail].append(image)

    def find(self, path: Path | str) -> list[Path]:
        """The images that share the longest end with `path`."""
        return next(filter(None, map(self._by_tail.get, _tails(path))), [])


def group_by_name(files: Iterable[Path], root: Path, ending: str) -> dict[str, list[Path]]:
    """Group the files whose stems have that ending by their paths from `root`, without the ending."""
    ending, named = without_extension(ending), defaultdict(list)
    for file in files:
        stem = without_extension(file.relative_to(root).as_posix())
        if stem.endswith(ending):
            named[stem.removesuffix(ending)].append(file)
    return dict(named)


@dataclass(frozen=True)
class Pair:
    """`masks` should hold one file or ShapeAnnotation. A check reports none, or several."""

    name: str
    image: Path
    masks: "tuple[Path | ShapeAnnotation, ...]"

    @property
    def file_name(self) -> str:
        return self.name + self.image.suffix


@dataclass
class Pairing:
    """`unused` are the masks with no image, and the pictures with neither ending. `skipped` counts other files."""

    pairs: list[Pair] = field(default_factory=list)
    unused: list[Path] = field(default_factory=list)
    skipped: int = 0


def _masks_named_like(name: str, image: Path, masks: dict[str, list[Path]]) -> tuple[Path, ...]:
    """The masks named like the image. For a.jpg, a.jpg.png takes precedence over a.png."""
    return tuple(masks.get(name + image.suffix) or masks.get(name, ()))


def expand_groups(images: Path, masks: Path) -> dict[str, tuple[Path, Path]]:
    """Expand a `*` in both folders to each subfolder. The keys are prefixes for their files' names."""
    if "*" not in images.parts:
        return {"": (images, masks)}
    star = images.parts.index("*")
    groups = {}
    for group in sorted(Path(*images.parts[:star]).glob("[!.]*")):
        folders = [Path(*(group.name if part == "*" else part for part in path.parts)) for path in (images, masks)]
        if folders[0].is_dir():
            groups[f"{group.name}/"] = folders[0], folders[1]
    return groups


def pair_files(images: Path, masks: Path, image_ending: str = "", mask_ending: str = "") -> Pairing:
    """Pair images and masks that have the same path below their folders, apart from endings and extensions."""
    pairing = Pairing()
    for group, (image_root, mask_root) in expand_groups(images, masks).items():
        (image_files, other_files), (mask_files, others_among_masks) = (
            list_images(root) if root.is_dir() else ([], 0) for root in (image_root, mask_root)
        )
        named_masks = group_by_name(mask_files, mask_root, mask_ending)
        used = {mask for files in named_masks.values() for mask in files}
        # The masks may lie among the images.
        named_images = group_by_name((file for file in image_files if file not in used), image_root, image_ending)
        pairs = [
            Pair(group + name, image, _masks_named_like(name, image, named_masks))
            for name, files in named_images.items()
            for image in files
        ]
        pairing.pairs += pairs
        unused = {*image_files, *mask_files} - {Path(file) for pair in pairs for file in (pair.image, *pair.masks)}
        # Cityscapes has three pictures of each mask.
        known = {file for file in unused - used if "_gtFine_" in file.name}
        pairing.unused += sorted(unused - known)
        pairing.skipped += len(known) + other_files + others_among_masks * (mask_root != image_root)
    return pairing


def pair_by_path_ending(
    names: Mapping[Path, str], folder: Path, endings: Sequence[str], folders: Mapping[str, str]
) -> list[Pair]:
    """Pair images from anywhere with the masks in `folder`, by the matching rule of `pair_files`.

    A mask's path below `folder` must be the end of its image's path, and long enough to tell the images apart.
    `endings` are the images' and the masks'. `folders` has, for an image folder's name, its mask folder's.
    """
    image_ending, mask_ending = endings

    def as_mask(tail: str) -> str:
        *parents, stem = tail.split("/")
        return "/".join([*(folders.get(parent, parent) for parent in parents), stem])

    images = {os.path.abspath(image) for image in names}
    files = [file for file in list_images(folder)[0] if os.path.abspath(file) not in images]
    with_ending, plain = (group_by_name(files, folder, ending) for ending in (mask_ending, ""))
    stems, ending = {key.rpartition("/")[2] for key in (*with_ending, *plain)}, without_extension(image_ending)
    tails = {}
    for image in names:
        # An audit has masks for a few images among very many.
        stem = without_extension(image.name)
        if any(key in stems or key + image.suffix in stems for key in (stem, stem.removesuffix(ending))):
            tails[image] = tuple(_tails(os.path.abspath(image))[1:])
    uses = Counter(tail for image_tails in set(tails.values()) for tail in image_tails)
    pairs = []
    for image, name in names.items():
        candidates = (
            _masks_named_like(key.removesuffix(ending), image, with_ending) or _masks_named_like(key, image, plain)
            for tail in tails.get(image, ())
            if uses[tail] == 1 or tail.count("/") == name.count("/")
            for key in (as_mask(tail), tail)
        )
        pairs.append(Pair(name, image, next(filter(None, candidates), ())))
    return pairs
