"""Output names that mirror the inputs' folders and never collide."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath


def _parts(path: Path) -> tuple[str, ...]:
    """The absolute path's parts, with a Windows drive as a plain folder name."""
    # Not resolved: a link keeps the name that the user knows it by.
    anchor, *rest = Path(os.path.abspath(path)).parts
    return re.sub(r"\W+", "_", anchor).strip("_"), *rest


def output_names(images: Sequence[Path], folders: Iterable[Path] = ()) -> dict[Path, str]:
    """Each image's path, without its suffix, below the deepest folder that holds all `images` and `folders`.

    Images that would then share a name, such as a.jpg and a.png, keep their suffixes.
    """
    parts = {image: _parts(image) for image in images}
    levels = zip(*(own[:-1] for own in parts.values()), *map(_parts, folders), strict=False)
    shared = len(list(itertools.takewhile(lambda level: len({*map(os.path.normcase, level)}) == 1, levels)))
    whole = {image: PurePosixPath(*own[shared:]) for image, own in parts.items()}
    names = {image: str(path.with_suffix("")) for image, path in whole.items()}
    while True:
        uses = Counter(name.casefold() for name in names.values())
        clashes = {image: str(whole[image]) for image, name in names.items() if uses[name.casefold()] > 1}
        if clashes.items() <= names.items():
            return names
        names |= clashes


def keep_earlier_names(names: Mapping[Path, str], sources: Mapping[str, str]) -> dict[Path, str]:
    """Give each image the name that it has in an earlier run's `sources`, which map names to files.

    One more input folder moves the common root, and would otherwise rename every image.
    """
    earlier = {source: name for name, source in sources.items()}
    kept = {image: earlier[source] for image in names if (source := os.path.abspath(image)) in earlier}
    taken = {name.casefold() for name in kept.values()}
    for image in (image for image in names if image not in kept):
        candidates = itertools.chain([names[image]], (f"{names[image]}~{count}" for count in itertools.count(2)))
        kept[image] = next(name for name in candidates if name.casefold() not in taken)
        taken.add(kept[image].casefold())
    return {image: kept[image] for image in names}
