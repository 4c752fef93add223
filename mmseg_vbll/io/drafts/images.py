"""Copy each draft's image, in a form that every labelling tool shows as the model saw it."""

import os
import re
import shutil
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.annotations.draft_list import FILE_NAME, Original, checksum
from mmseg_vbll.io.atomic import atomic_write


@dataclass(frozen=True)
class Draft:
    """An image with its predicted labels.

    Attributes:
        name: its name in the run, such as `day1/a`.
        source: its file.
        labels: H×W class indices of the upright image, with 255 for no data.
        picture: gives the upright image as H×W×3 RGB bytes. Called only if tools cannot be given `source`.
    """

    name: str
    source: Path
    labels: np.ndarray
    picture: Callable[[], np.ndarray]


def _inspect(path: Path) -> tuple[str, tuple[int, ...] | None]:
    """The suffix for the image's copy, and its height and width if the file itself can be that copy."""
    with suppress(OSError, ValueError, SyntaxError, Image.DecompressionBombError), Image.open(path) as image:
        if image.format in ("JPEG", "MPO", "PNG"):
            # Pillow gives a colour PNG of 16 bits the mode RGB too.
            plain = image.mode in ("RGB", "L") and ";" not in str(image.tile[0][3])
            # Some tools apply an EXIF rotation, and some do not.
            plain &= image.getexif().get(ExifTags.Base.Orientation, 1) == 1
            return ".png" if image.format == "PNG" else ".jpg", image.size[::-1] if plain else None
    return ".png", None


def _check_size(draft: Draft, size: tuple[int, ...]) -> None:
    if size != draft.labels.shape:
        height, width = draft.labels.shape
        raise DataError(
            f"{draft.source} is {size[1]}×{size[0]}, but its labels are {width}×{height}. Predict on it again."
        )


class ImageCopies:
    """`originals` has the original of each image written so far, by the copy's name."""

    def __init__(self) -> None:
        self.originals: dict[str, Original] = {}
        self._taken = {Path(FILE_NAME).stem}

    def _free_name(self, name: str) -> str:
        """Searches skip a name that starts with a dot, and CVAT's lists one that starts with # or a space."""
        name = re.sub(r"(?<![^/])[.#\s]|\s$|[\x00-\x1f\\\"\ud800-\udfff]", "_", unicodedata.normalize("NFC", name))
        name = name.lstrip("/")
        while name.casefold() in self._taken:
            name += "_"
        self._taken.add(name.casefold())
        return name

    def write(self, draft: Draft, folder: Path) -> tuple[str, str]:
        """Returns the copy's path from `folder`, as a name and a suffix."""
        if not draft.source.is_file():
            raise DataError(f"{draft.source} is gone. Put it back, or predict on the images where they are now.")
        name, (suffix, size) = self._free_name(draft.name), _inspect(draft.source)
        with atomic_write(folder / f"{name}{suffix}") as file:
            if size:
                _check_size(draft, size)
                with draft.source.open("rb") as source:
                    shutil.copyfileobj(source, file)
            else:
                picture = draft.picture()
                _check_size(draft, picture.shape[:2])
                Image.fromarray(picture).save(file, "PNG" if suffix == ".png" else "JPEG", quality=95)
        self.originals[name] = Original(os.path.abspath(draft.source), checksum(draft.source), copied=bool(size))
        return name, suffix
