"""Read a file that lists classes: a name on each line, CSV of names and values, or CVAT's labelmap.txt."""

import csv
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from PIL import ImageColor

from mmseg_vbll.errors import DataError
from mmseg_vbll.files.annotations.names import is_ignored, name_key
from mmseg_vbll.files.annotations.text import parsing, read_text
from mmseg_vbll.files.masks import REST, Value

#: A class's name, and its value in the masks if that is given.
Entry = tuple[str, Value | None]

_FORM = "Write one class on each line, as `weed` or as `weed,2`, with commas between columns."
_NAME_HEADING = r"(class|label|category)? ?(names?)?|classes|labels|categories"
_VALUE_HEADING = r"(pixel|class|label|mask)? ?(value|id|index|colou?r)"
# A number in a column of its own, or after a name.
_HAS_VALUE = r'(^|[,;|])[\s"]*-?\d[\d.eE+]*[\s"]*[,;|]|[,;|:=][\s"]*-?\d[\d.eE+]*"?$|\t'
# Neither a colour nor a spreadsheet's #N/A.
_COMMENT = r"#(?![0-9a-fA-F]{6}|[A-Z/0]+[!?]?,)"
_LABELMAP_LINE = r"([^:]+):([\d, ]*):[^:]*:[^:]*"


def parse_value(text: str) -> Value | None:
    """Parse a number, R,G,B or #RRGGBB. A grey stays a colour, so that it is not taken for a palette index."""
    text = text.strip().strip("()[]")
    if text == REST:
        return REST
    if re.fullmatch(r"#[0-9a-fA-F]{6}", text):
        return ImageColor.getrgb(text)
    if re.fullmatch(r"\d+ *, *\d+ *, *\d+", text):
        return tuple(int(part) for part in text.split(","))
    return int(text.partition(".")[0]) if re.fullmatch(r"-?\d+(\.0+)?", text) else None


def parse_entry(text: str) -> Entry:
    """Parse NAME or NAME=VALUE."""
    name, _, given = text.rpartition("=")
    value = parse_value(given) if name else None
    return (text if value is None else name).strip(), value


def first_bad_name(names: Iterable[str]) -> str | None:
    """The first name that is empty, repeated or holds a control character."""
    seen = set()
    for name in names:
        if not name or name in seen or any(unicodedata.category(letter) in ("Cc", "Cs") for letter in name):
            return name
        seen.add(name)
    return None


def _table(rows: Sequence[list[str]]) -> list[Entry] | None:
    """Rows of a name and a value, in either order, under an optional heading."""
    found = []
    for name, value in ((0, slice(1, None)), (-1, slice(-1))):
        entries = [(row[name], parse_value(",".join(row[value]))) for row in rows]
        # A heading has no number in it, or it would be a mistyped class.
        headed = not any(letter.isdecimal() for cell in rows[0] for letter in cell)
        if headed and re.fullmatch(_VALUE_HEADING, name_key(rows[0][name])):
            continue
        body = entries[headed and len(rows[0]) > 1 :]
        if body and all(value is not None for _, value in body):
            found.append(body)
    return found[0] if len(found) == 1 else None


def _entries(path: Path, lines: list[str]) -> list[Entry]:
    if all(fields := [re.fullmatch(_LABELMAP_LINE, line) for line in lines]):
        return [(found[1].strip(), parse_value(found[2])) for found in fields if found]
    if all(value is not None for _, value in map(parse_entry, lines)):
        return list(map(parse_entry, lines))
    rows = [[cell.strip() for cell in row if cell.strip()] for row in csv.reader(lines, skipinitialspace=True)]
    if table := _table(rows):
        return table
    if len(rows) == 1:
        lines = rows[0]
    elif any(all(re.fullmatch(cell + ",*", line) for line in lines) for cell in ('"[^"]*"', '[^",]*')):
        # One column, as a spreadsheet saves it.
        lines = [row[0] for row in rows]
    lines = lines[bool(re.fullmatch(_NAME_HEADING, name_key(lines[0].rstrip(":")))) :]
    # Read as names, lines of other forms would go to the wrong values.
    odd = [line for line in lines if re.search(_HAS_VALUE, line)]
    # In a table, blame the row that lacks its value.
    odd = (odd and [line for line in lines[1:] if line not in odd]) or odd
    odd += (
        lines[:1] if lines and re.fullmatch(_VALUE_HEADING, name_key(lines[0])) and lines[-1].isdecimal() else []
    )
    numbered = [line for line in lines if re.search(r"^-?\d+[\s.:)=-]+\D|\s-?\d+$", line)]
    odd += numbered if len(numbered) > 1 and numbered in (lines, lines[1:]) and "0" in numbered[0] else []
    odd += numbered if numbered == lines else []
    if odd:
        raise DataError(f"{path} is not a list of names, or of names and values: see {odd[0]!r}. {_FORM}")
    return [(line, None) for line in lines]


def read_class_file(path: Path) -> dict[str, Value | None]:
    """Each class's value in the masks, or None for all if the file has only names."""
    if path.suffix.lower() in (".json", ".yaml", ".yml", ".xml", ".xlsx"):
        raise DataError(f"{path} is not a list of classes. {_FORM}")
    with parsing(path, "a list of classes"):
        lines = [line.strip() for line in read_text(path).splitlines()]
        lines = [line for line in lines if line.strip(', "') and not re.match(_COMMENT, line)]
        try:
            entries = _entries(path, lines)
        except csv.Error as error:
            raise ValueError(error) from error
    entries = [(name, value) for name, value in entries if not (is_ignored(name) and value is None)]
    if not entries:
        raise DataError(f"{path} lists no classes. {_FORM}")
    if (bad := first_bad_name(name for name, _ in entries)) is not None:
        raise DataError(f"{path} has the name {bad!r}, which is empty, repeated or unprintable. Name each once.")
    if len({value is None for _, value in entries}) > 1:
        raise DataError(f"{path} gives a value for only some classes. Give one for all, or for none.")
    return dict(entries)
