"""Output names that mirror the inputs' folders and never collide."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path


def output_names(images: Sequence[Path], folders: Iterable[Path] = ()) -> dict[Path, str]:
    """Each image's path below the deepest folder that holds all `images` and `folders`, less its suffix.

    Images that would then share a name, such as a.jpg and a.png, keep their suffixes.
    """
    # Not resolved: a link keeps the name that the user knows it by.
    absolute = {image: Path(os.path.abspath(image)) for image in images}
    root = os.path.commonpath([*(path.parent for path in absolute.values()), *map(os.path.abspath, folders)])
    whole = {image: path.relative_to(root) for image, path in absolute.items()}
    names = {image: path.with_suffix("").as_posix() for image, path in whole.items()}
    while True:
        uses = Counter(name.casefold() for name in names.values())
        clashes = {image: whole[image].as_posix() for image, name in names.items() if uses[name.casefold()] > 1}
        if clashes.items() <= names.items():
            return names
        names |= clashes
