"""Find the input images of `predict`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.listing import SUFFIXES, list_images


@dataclass
class Inputs:
    """`skipped` counts the hidden files, the masks, and the files that are not images."""

    images: list[Path] = field(default_factory=list)
    folders: list[Path] = field(default_factory=list)
    skipped: int = 0


def find_inputs(paths: Sequence[str | Path], is_mask: Callable[[Path, Path], bool] = lambda *_: False) -> Inputs:
    """The given files, and the images at any depth in the given folders. `is_mask` gets a file and its folder."""
    inputs = Inputs()
    found = []
    for path in map(Path, paths):
        if path.is_dir():
            inputs.folders.append(path)
            files, others = list_images(path)
            images = [file for file in files if not is_mask(file, path)]
            inputs.skipped += others + len(files) - len(images)
            found += images
        elif os.path.lexists(path):
            found.append(path)
        else:
            raise DataError(f"{path} does not exist. Give image files, or folders that hold them.")
    inputs.images = list({os.path.abspath(image): image for image in found}.values())
    if not inputs.images:
        raise DataError(f"There are no images in {', '.join(map(str, paths))}. Looked for {' '.join(SUFFIXES)}.")
    return inputs
