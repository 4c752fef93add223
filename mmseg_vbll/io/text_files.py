"""Read text files that users may have edited, and report whatever is wrong with one as a DataError."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml
from PIL.Image import DecompressionBombError

from mmseg_vbll.errors import DataError

MEBIBYTE = 2**20
_PARSE_ERRORS = (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


@contextmanager
def parsing(source: object, kind: str) -> Iterator[None]:
    """Turn the errors of a parser, and of code that trusts the file's structure, into a DataError."""
    try:
        yield
    except DataError:
        raise
    except UnicodeError as error:
        raise DataError(f"{source} is not UTF-8 text. Save it as that.") from error
    except (*_PARSE_ERRORS, yaml.YAMLError, csv.Error, DecompressionBombError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else " ".join(str(error).split())[:200]
        raise DataError(f"{source} cannot be read as {kind} ({cause}). Correct it, or export it again.") from error


def read_text(path: Path, limit: int = MEBIBYTE) -> str:
    """Read UTF-8, within `parsing`. A file of more than `limit` bytes is refused unread."""
    if (size := path.stat().st_size) > limit:
        raise DataError(
            f"{path} has {size / MEBIBYTE:,.0f} MiB, and the most for such a file is {limit // MEBIBYTE:,} MiB. "
            "Check that it is the right file, or export the data in parts."
        )
    text = path.read_text(encoding="utf-8-sig")
    if "\0" in text:  # UTF-16 with no byte order mark is valid UTF-8.
        raise UnicodeError
    return text


def has_json_key(path: Path, *keys: str) -> bool:
    """Whether one of the keys occurs in the first 64 KiB. This spares parsing JSON files of other kinds."""
    with parsing(path, "JSON"), path.open("rb") as file:
        # Without its zero bytes, a file in UTF-16 is found too, and so refused for what it is.
        start = file.read(2**16).replace(b"\0", b"")
    return any(f'"{key}"'.encode() in start for key in keys)
