"""Find the input images of `predict`."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mmengine import Config

from mmseg_vbll.datasets.settings import MaskNaming
from mmseg_vbll.errors import DataError
from mmseg_vbll.io.listing import FOLDERS, SUFFIXES, list_images
from mmseg_vbll.labels import annotations_at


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


def mask_test(cfg: Config, labels: Path | None) -> Callable[[Path, Path], bool]:
    """The `is_mask` of `find_inputs`: files among the `labels`, or named as the config's masks are."""
    naming, is_annotation_folder = MaskNaming.of(cfg), functools.cache(annotations_at)

    def is_mask(file: Path, root: Path) -> bool:
        between = (folder for folder in file.parents if root in folder.parents)
        # A labelling tool's folder holds its images too.
        in_labels = labels is not None and any(map(labels.samefile, between)) and not is_annotation_folder(labels)
        return in_labels or naming.is_mask(file, root)

    return is_mask


def check_outside_outputs(paths: Sequence[Path], out_dir: Path) -> None:
    # `Path.resolve` would raise for a link to itself.
    written = [os.path.realpath(out_dir / name) for name in FOLDERS]
    for path in paths:
        if any(map(Path(os.path.realpath(path)).is_relative_to, written)):
            raise DataError(f"{path} lies where the outputs would go. Choose another output folder.")
