"""drafts.json, which says of a folder of drafts what the tools' formats cannot: the originals, and the classes."""

import json
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.atomic import write_text
from mmseg_vbll.io.text_files import MEBIBYTE, has_json_key, parsing, read_text

FILE_NAME = "drafts.json"
_FORMAT, _VERSION = "mmseg-vbll-drafts", 2


def checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(MEBIBYTE):
            value = zlib.crc32(block, value)
    return value


@dataclass(frozen=True)
class Original:
    """The file that a draft was predicted on. Unless it was `copied`, the folder holds only a picture of it."""

    path: str
    checksum: int
    copied: bool


@dataclass(frozen=True)
class DraftList:
    """What a folder of drafts was written from.

    Attributes:
        reader: a key of `READERS`.
        classes: the model's classes in order, with their colours.
        originals: by each image's name in the export.
        background: its index in `classes`. None stands for the class that is named so, if there is one.
    """

    reader: str
    classes: dict[str, tuple[int, ...]]
    originals: dict[str, Original]
    background: int | None = None

    def write(self, folder: Path) -> None:
        write_text(folder / FILE_NAME, json.dumps(dict(format=_FORMAT, version=_VERSION) | asdict(self), indent=1))

    @classmethod
    def read(cls, folder: Path) -> "DraftList | None":
        if not ((path := folder / FILE_NAME).is_file() and has_json_key(path, _FORMAT)):
            return None
        with parsing(path, "a list of drafts"):
            content = json.loads(read_text(path, 256 * MEBIBYTE))
            if content["version"] > _VERSION:
                raise DataError(f"{path} was written by a later mmseg-vbll. Upgrade this one.")
            classes = {name: tuple(colour) for name, colour in content["classes"].items()}
            originals = {name: Original(**entry) for name, entry in content["originals"].items()}
            return cls(content["reader"], classes, originals, content.get("background"))
