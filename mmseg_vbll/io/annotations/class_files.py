"""Read a file that lists classes: a name on each line, CSV of names and values, or CVAT's labelmap.txt."""

import csv
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.annotations.names import is_ignored, tidy
from mmseg_vbll.io.masks import REST, Value
from mmseg_vbll.io.text_files import parsing, read_text

#: A class's name, and its value in the masks if that is given.
Entry = tuple[str, Value | None]

_FORM = "Write one class on each line, as `weed` or as `weed,2`."
_DELIMITERS = ",;\t|"
_MAX_LINES, _MAX_LETTERS = 1000, 50_000


def parse_value(text: str) -> Value | None:
    """Parse a number, R,G,B or #RRGGBB. A grey stays a colour, so that it is not taken for a palette index."""
    text = text.strip().strip("()[]")
    with suppress(ValueError):
        if text.startswith("#") and len(text) == 7:
            return tuple(bytes.fromhex(text[1:]))
        numbers = [float(part) for part in text.split(",")]
        if len(numbers) in (1, 3) and all(map(float.is_integer, numbers)):
            return tuple(map(int, numbers)) if numbers[1:] else int(numbers[0])
    return REST if text == REST else None


def parse_entry(text: str) -> Entry:
    """Parse NAME or NAME=VALUE."""
    name, _, given = text.rpartition("=")
    value = parse_value(given) if name else None
    return tidy(text if value is None else name), value


def first_bad_name(names: Iterable[str]) -> str | None:
    """The first name that is empty, repeated or holds a control character."""
    seen = set()
    for name in names:
        if not name or name in seen or any(unicodedata.category(letter) in ("Cc", "Cs") for letter in name):
            return name
        seen.add(name)
    return None


def _cells(line: str, delimiter: str) -> list[str]:
    row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell for cell in map(tidy, row) if cell]


def _has_value(cells: Iterable[str]) -> bool:
    return any(parse_value(cell) is not None for cell in cells)


def _split_number(line: str) -> tuple[int | None, str]:
    """The number that is the line's first or last word, if there is one, and its other words."""
    words = line.translate(dict.fromkeys(map(ord, _DELIMITERS + '":)='), " ")).split()
    for place in (0, -1) if len(words) > 1 else ():
        if isinstance(number := parse_value(words[place]), int):
            del words[place]
            return number, " ".join(words)
    return None, line


def _with_values(path: Path, lines: Sequence[str]) -> list[Entry] | None:
    """Read the lines in the form that gives the most values. Those above the first class are no classes."""
    readings = [list(map(parse_entry, lines))]
    for rows in ([_cells(line, delimiter) or [""] for line in lines] for delimiter in _DELIMITERS):
        # Under a heading of more than two columns, the further ones are remarks, unless they hold numbers.
        if any(len(row) > 2 and not _has_value(row) for row in rows):
            rows = [row if _has_value(row[2:]) else row[:2] for row in rows]
        readings.append([(row[0], parse_value(",".join(row[1:]))) for row in rows])
        readings.append([(row[-1], parse_value(",".join(row[:-1]))) for row in rows])
    counts = [sum(value is not None for _, value in entries) for entries in readings]
    if not max(counts):
        return None
    entries, *others = (own for own, count in zip(readings, counts, strict=True) if count == max(counts))
    start = next(place for place, (_, value) in enumerate(entries) if value is not None)
    odd = [line for line, (_, value) in zip(lines[start:], entries[start:], strict=True) if value is None]
    # A line with a number, or one below the heading, is a mistyped class.
    headed = any(name.lower() in ("name", "class") for name, _ in entries[:start][:-1])
    odd += [line for line in lines[:start][-1:] if headed or _split_number(line)[0] is not None]
    if odd := [line for line in odd if not is_ignored(line)]:
        raise DataError(f"{path} gives values for its classes, but none can be read in {odd[0]!r}. {_FORM}")
    # With numbers for names, only a heading such as Roboflow's `Pixel Value, Class` tells the columns apart.
    valid = [own for own in (entries, *others) if start and "value" not in own[start - 1][0].lower()]
    if others and others[0][start:] != entries[start:] and len(valid) != 1:
        raise DataError(f"{path} has numbers in both columns. Add the heading `name,value` or `value,name`.")
    return (valid[0] if others and valid else entries)[start:]


def _names_only(path: Path, lines: Sequence[str]) -> list[str]:
    """Every line is a class, since nothing tells a title from a name."""
    tables = [[_cells(line, delimiter) for line in lines] for delimiter in _DELIMITERS]
    # A spreadsheet may add quotes and empty cells. A name may hold a comma.
    columns = ([row[0] for row in rows] for rows in tables if all(len(row) == 1 for row in rows))
    column = min(columns, key=lambda names: len("".join(names)), default=[])
    # Read as names, `2 weed` and `2,weed,green` would go to the wrong values. But `grade 2` is a name.
    numbered = {rest: number for number, rest in map(_split_number, lines) if number is not None}
    shifted = len(numbered) > 1 and len(numbered) >= len(lines) - (0 in numbered.values())
    odd = [line for line in lines for sign in _DELIMITERS if sign in line and _has_value(_cells(line, sign))]
    if len(lines) > 1 and (shifted or odd):
        raise DataError(
            f"{path} is no list of names, with or without values: see {(odd or lines)[-1][:80]!r}. {_FORM}"
        )
    return tables[0][0] if len(lines) == 1 else column or list(map(tidy, lines))


def _entries(path: Path, lines: list[str]) -> list[Entry]:
    if not (lines := [line for line in lines if line.strip(_DELIMITERS + ' "') and line.split()[0].strip("#")]):
        return []
    if len(lines) > _MAX_LINES or sum(map(len, lines)) > _MAX_LETTERS:
        raise DataError(f"{path}, of {len(lines):,} lines, is too long for a list of classes. {_FORM}")
    for line in (line for line in lines if line.count('"') % 2 and ',"' in f",{line}".replace(" ", "")):
        raise DataError(f'{path} has a " that is not closed in {line!r}. {_FORM}')
    fields = [line.split(":") for line in lines if not line.startswith("#")]
    if any(len(own) == 4 and (not own[1].strip() or parse_value(own[1]) is not None) for own in fields):
        for own in (own for own in fields if len(own) != 4 or (own[1].strip() and parse_value(own[1]) is None)):
            raise DataError(f"{path} has the line {':'.join(own)!r}. Write each as `weed:250,50,83::`.")
        return [(tidy(name), parse_value(colour)) for name, colour, _, _ in fields]
    return _with_values(path, lines) or [(name, None) for name in _names_only(path, lines)]


def read_class_file(path: Path) -> dict[str, Value | None]:
    """Each class's value in the masks, or None for all if the file has only names. `# ` starts a comment."""
    if path.suffix.lower() in (".json", ".yaml", ".yml", ".xml", ".xlsx"):
        raise DataError(f"{path} is not a list of classes. {_FORM}")
    with parsing(path, "a list of classes"):
        entries = _entries(path, [line.strip() for line in read_text(path).splitlines()])
    entries = [(name, value) for name, value in entries if not (is_ignored(name) and value is None)]
    if not entries:
        raise DataError(f"{path} lists no classes. {_FORM}")
    if (bad := first_bad_name(name for name, _ in entries)) is not None:
        raise DataError(f"{path} has the name {bad!r}, which is empty, repeated or unprintable. Name each once.")
    if len({value is None for _, value in entries}) > 1:
        raise DataError(f"{path} gives a value for only some classes. Give one for all, or for none.")
    if entries[-1] == ("Total", sum(value for _, value in entries[:-1] if isinstance(value, int))):
        raise DataError(f"{path} ends with a total of its values, which is no class. Remove that line.")
    return dict(entries)
