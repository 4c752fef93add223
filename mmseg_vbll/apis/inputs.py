"""Find the images that a user points at, and refuse those that the pipeline would misread."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image, ImageMode

from mmseg_vbll.engine.output_folder import OUTPUT_FOLDERS, is_output_folder
from mmseg_vbll.errors import DataError

_SUFFIXES = (".bmp", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp")


@dataclass
class Inputs:
    """`skipped` counts the hidden files and those that are not images."""

    images: list[Path] = field(default_factory=list)
    folders: list[Path] = field(default_factory=list)
    skipped: int = 0


def find_inputs(paths: Sequence[str | Path]) -> Inputs:
    """The given files, and the images at any depth in the given folders. Earlier runs' outputs are left out."""
    inputs = Inputs()
    found = []
    for path in map(Path, paths):
        if path.is_dir():
            inputs.folders.append(path)
            files = _list_files(path)
            images = [file for file in files if file.suffix.lower() in _SUFFIXES and not file.name.startswith(".")]
            inputs.skipped += len(files) - len(images)
            found += images
        elif path.exists():
            found.append(path)
        else:
            raise DataError(f"{path} does not exist. Give image files, or folders that hold them.")
    inputs.images = list({os.path.abspath(image): image for image in found}.values())
    if not inputs.images:
        raise DataError(f"There are no images in {', '.join(map(str, paths))}. Looked for {' '.join(_SUFFIXES)}.")
    return inputs


def _list_files(root: Path) -> list[Path]:
    files: list[Path] = []
    visited = set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        # A link may lead back to a folder above it.
        if os.path.realpath(folder) in visited:
            subfolders.clear()
            continue
        visited.add(os.path.realpath(folder))
        ours = OUTPUT_FOLDERS if is_output_folder(Path(folder)) else ()
        subfolders[:] = sorted(name for name in subfolders if name not in ours and not name.startswith("."))
        files += [Path(folder, name) for name in sorted(names)]
    return files


def check_image(path: Path) -> None:
    """OpenCV fills in a truncated JPEG, darkens 12-bit data and drops a TIFF's later pages, all silently."""
    try:
        with Image.open(path) as image:
            pages = getattr(image, "n_frames", 1) if image.format == "TIFF" else 1
            eight_bits = ImageMode.getmode(image.mode).typestr in ("|u1", "|b1")
            # Pillow calls 16-bit colour "RGB". Only the way that it would decode the file tells.
            eight_bits &= not any(";16" in str(tile[3]) for tile in image.tile if image.format != "BMP")
            image.load()
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise DataError(f"It cannot be read as an image ({error}). Replace it or remove it.") from error
    if pages > 1:
        raise DataError(f"It has {pages} pages. Save each page as a file of its own.")
    if not eight_bits:
        raise DataError("It has more than 8 bits a value. Convert it to 8 bits as the training images were.")
