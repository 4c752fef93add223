"""What drafts have in every format: copies of the images, a legend of the classes, and drafts.json.

A draft is an image with its predicted labels, for a person to correct in a labelling tool.
"""

import base64
import os
import re
import shutil
import unicodedata
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image

from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.io.annotations.class_names import BACKGROUND, IGNORED, first_bad_name, is_background, tidy_name
from mmseg_vbll.io.annotations.shapes import VOID
from mmseg_vbll.io.atomic import atomic_write, write_text
from mmseg_vbll.io.geotiff import Grid, write_sidecar
from mmseg_vbll.io.text_files import MEBIBYTE, has_json_key, parsing
from mmseg_vbll.io.versioned import VersionedJson

Colour = tuple[int, ...]

DRAFTS_FILE = "drafts.json"
_FORMAT = "mmseg-vbll-drafts"
_JSON = VersionedJson(_FORMAT, 2, "a list of drafts", version_key="version")
BLACK = (0, 0, 0)
#: VOC's colour for void.
VOID_COLOUR = (224, 224, 192)


@dataclass(frozen=True)
class Draft:
    """An image with its predicted labels.

    Attributes:
        name: its name in the run, such as `day1/a`.
        source: its file.
        labels: H×W class indices of the upright image, with 255 for no data.
        picture: gives the upright image as H×W×3 RGB bytes. Called only if tools cannot be given `source`.
        objects: H×W, with a number from 1 on each object that is to be a shape of its own, and 0 elsewhere.
        is_window: whether it shows a part of a larger image. `source` is then only a name, of no file.
        grid: where a window lies on the ground.
    """

    name: str
    source: Path
    labels: np.ndarray
    picture: Callable[[], np.ndarray]
    objects: np.ndarray | None = None
    is_window: bool = False
    grid: Grid | None = None

    def object_numbers(self) -> np.ndarray:
        return np.zeros(self.labels.shape, np.uint8) if self.objects is None else self.objects


@dataclass(frozen=True)
class Original:
    """The file that a draft was predicted on. Unless it was `copied`, the folder holds only a picture of it."""

    path: str
    checksum: int
    copied: bool


@dataclass(frozen=True)
class DraftList:
    """The content of drafts.json, which says what the tools' formats cannot.

    Attributes:
        reader: a key of `READERS`.
        classes: the model's classes in order, with their colours.
        originals: by each image's name in the folder.
        background: its index in `classes`. None stands for the class that is named so, if there is one.
        drafted: each draft's labels as they were written, as a PNG in base64. Older lists lack them.
        objects: the classes whose objects were drawn apart.
    """

    reader: str
    classes: dict[str, Colour]
    originals: dict[str, Original]
    background: int | None = None
    drafted: dict[str, str] = field(default_factory=dict)
    objects: Sequence[str] = ()

    def drafted_labels(self, name: str) -> np.ndarray | None:
        """H×W indices of `classes`, to tell a corrected draft from an untouched one."""
        if name not in self.drafted:
            return None
        with parsing(DRAFTS_FILE, _JSON.kind):
            labels = cv2.imdecode(
                np.frombuffer(base64.b64decode(self.drafted[name]), np.uint8), cv2.IMREAD_GRAYSCALE
            )
            return np.asarray(labels, np.uint8)

    def write(self, folder: Path) -> None:
        write_text(folder / DRAFTS_FILE, _JSON.dumps(asdict(self), indent=1))

    @classmethod
    def read(cls, folder: Path) -> "DraftList | None":
        """None if the folder has no drafts.json of ours."""
        if not ((path := folder / DRAFTS_FILE).is_file() and has_json_key(path, _FORMAT)):
            return None
        with _JSON.reading(path) as content:
            classes = {name: tuple(colour) for name, colour in content["classes"].items()}
            originals = {name: Original(**entry) for name, entry in content["originals"].items()}
            optional = {name: content[name] for name in ("background", "drafted", "objects") if name in content}
            return cls(content["reader"], classes, originals, **optional)


def voc_colour(index: int) -> Colour:
    """VOC's colour map. It deals an index's bits to red, green and blue in turn, from the top: 1 is 128,0,0."""
    colour = [0, 0, 0]
    for bit in range(9):
        colour[bit % 3] |= (index >> bit & 1) << (7 - bit // 3)
    return tuple(colour)


def _distinct_colours(names: Sequence[str], palette: Sequence[Sequence[int]]) -> list[Colour]:
    """The palette, with another colour for each class that a mask could not tell from the others."""
    given = [tuple(map(int, colour)) for colour in palette]
    # A dark grey would be read as an index, and CVAT keeps black for the background.
    taken: set[tuple[int, ...]] = {VOID_COLOUR, *((index,) * 3 for index in range(len(names) + 1))}
    spare = (colour for colour in map(voc_colour, range(1024)) if colour not in taken and colour not in given)
    colours = []
    for index, name in enumerate(names):
        colour = given[index] if index < len(given) else VOID_COLOUR
        is_black_background = (index, name, colour) == (0, BACKGROUND, BLACK)
        colours.append(colour if is_black_background or colour not in taken else next(spare))
        taken.add(colours[-1])
    return colours


@dataclass(frozen=True)
class Legend:
    """The name and colour under which a tool shows each class. The background is always named `background`."""

    names: list[str]
    colours: list[Colour]

    @classmethod
    def of(cls, classes: Sequence[str], palette: Sequence[Sequence[int]], background: int | None) -> "Legend":
        if not 0 < len(classes) < VOID:
            raise ConfigError(f"The model has {len(classes)} classes, and drafts can hold 1 to {VOID - 1}.")
        names = [BACKGROUND if is_background(name) else tidy_name(name) for name in classes]
        if background is not None:
            names[background] = BACKGROUND
        if (bad := first_bad_name([IGNORED, *names])) is not None:
            raise ConfigError(
                f"The class name {bad!r} is empty, repeated or unprintable, so a labelling tool could not tell "
                "the classes apart. Rename it in the config, and predict again."
            )
        return cls(names, _distinct_colours(names, palette))

    @property
    def background(self) -> int | None:
        return self.names.index(BACKGROUND) if BACKGROUND in self.names else None

    @property
    def entries(self) -> dict[int, tuple[str, Colour]]:
        """The name and colour of each label, void last."""
        return dict(enumerate(zip(self.names, self.colours, strict=True))) | {VOID: (IGNORED, VOID_COLOUR)}


def file_checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(MEBIBYTE):
            value = zlib.crc32(block, value)
    return value


def _copy_format(path: Path) -> tuple[str, tuple[int, ...] | None]:
    """The suffix for an image's copy, and the image's height and width if the file itself can be that copy."""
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
    """Copies each draft's image, in a form that every labelling tool shows as the model saw it.

    `originals` has the original of each image written so far, by the copy's name, and `drafted` its labels.
    """

    def __init__(self) -> None:
        self.originals: dict[str, Original] = {}
        self.drafted: dict[str, str] = {}
        self._taken = {Path(DRAFTS_FILE).stem}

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
        if not (draft.is_window or draft.source.is_file()):
            raise DataError(f"{draft.source} is gone. Put it back, or predict on the images where they are now.")
        name = self._free_name(draft.name)
        suffix, size = _copy_format(draft.source)
        with atomic_write(folder / f"{name}{suffix}") as file:
            if size:
                _check_size(draft, size)
                with draft.source.open("rb") as source:
                    shutil.copyfileobj(source, file)
            else:
                picture = draft.picture()
                _check_size(draft, picture.shape[:2])
                Image.fromarray(picture).save(file, "PNG" if suffix == ".png" else "JPEG", quality=95)
        if draft.grid:
            write_sidecar(folder / f"{name}{suffix}", draft.grid)
        checksum = file_checksum(folder / f"{name}{suffix}" if draft.is_window else draft.source)
        self.originals[name] = Original(os.path.abspath(draft.source), checksum, bool(size) or draft.is_window)
        _, png = cv2.imencode(".png", draft.labels.astype(np.uint8), [cv2.IMWRITE_PNG_COMPRESSION, 6])
        self.drafted[name] = base64.b64encode(png.tobytes()).decode()
        return name, suffix
