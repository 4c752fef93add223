"""Find the images that a user points at."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mmseg_vbll.datasets.listing import SUFFIXES, list_images
from mmseg_vbll.engine.run_files import FOLDERS, read_run
from mmseg_vbll.errors import DataError


@dataclass
class Inputs:
    """`skipped` counts the hidden files and those that are not images."""

    images: list[Path] = field(default_factory=list)
    folders: list[Path] = field(default_factory=list)
    skipped: int = 0


def find_inputs(paths: Sequence[str | Path], masks: Path | None = None) -> Inputs:
    """The given files, and the images at any depth in the given folders, but for `masks` and earlier outputs."""

    def left_out(folder: Path) -> Collection[str]:
        is_above_masks = masks is not None and masks.resolve().parent == folder.resolve()
        return [
            *(FOLDERS if read_run(folder) else ()),
            *([masks.resolve().name] if masks and is_above_masks else ()),
        ]

    inputs = Inputs()
    found = []
    for path in map(Path, paths):
        if path.is_dir():
            inputs.folders.append(path)
            images, others = list_images(path, left_out)
            inputs.skipped += others
            found += images
        elif path.exists():
            found.append(path)
        else:
            raise DataError(f"{path} does not exist. Give image files, or folders that hold them.")
    inputs.images = list({os.path.abspath(image): image for image in found}.values())
    if not inputs.images:
        raise DataError(f"There are no images in {', '.join(map(str, paths))}. Looked for {' '.join(SUFFIXES)}.")
    return inputs
