"""Compare class names, and read them from a class file.

A class file has a name on each line, is CSV of names and values, or is CVAT's labelmap.txt.
"""

import csv
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.mask_values import Value, parse_value
from mmseg_vbll.io.text_files import parsing, read_text

BACKGROUND = "background"
#: labelme's name for what has no label.
IGNORED = "__ignore__"
#: A class's name, and its value in the masks if that is given.
Entry = tuple[str, Value | None]

_FIX = "Write one class on each line, as `weed` or as `weed,2`."
_DELIMITERS = ",;\t|"
_MAX_LINES, _MAX_LETTERS = 1000, 50_000


def tidy_name(name: str) -> str:
    """Strip a name, and put one plain space for any that word processors write. A line break within it stays."""
    return re.sub(r"[^\S\n\r]+", " ", re.sub("[\u200b\ufeff]", "", name).strip())


def name_key(name: str) -> str:
    """What spellings of one name share: `Dead_leaf` and `dead leaf` have one key. But -1 is not 1, nor A- A."""
    folded = unicodedata.normalize("NFKC", tidy_name(name)).casefold().strip(" _")
    key = re.sub(r"(?<=\w)[ _-]+(?=\w)", " ", folded)
    return BACKGROUND if key == "bg" else key


def is_background(name: str) -> bool:
    return name_key(name) == BACKGROUND


def first_bad_name(names: Iterable[str]) -> str | None:
    """The first name that is empty, repeated or holds a control character."""
    seen = set()
    for name in names:
        if not name or name in seen or any(unicodedata.category(letter) in ("Cc", "Cs") for letter in name):
            return name
        seen.add(name)
    return None


def checked_name(given: object, source: object) -> str:
    """A class name from JSON or YAML, where it may be a number, or null."""
    name = tidy_name(str(given)) if isinstance(given, str | int | float) else ""
    if first_bad_name([name]) is not None:
        what = f"the class name {name!r}, which is unprintable" if name else "a class with an empty or null name"
        raise DataError(f"{source} has {what}. Give it a name of one line.")
    return name


def match_names(names: Sequence[str], known: Sequence[Mapping[str, int]], source: object) -> dict[str, int]:
    """The label of each name that is in one of the `known` tables. Exact spellings win, then earlier tables."""
    labels = {}
    for name in names:
        exact = ({name: table[name]} for table in known if name in table)
        loose = ({other: table[other] for other in table if name_key(other) == name_key(name)} for table in known)
        matches = next(exact, None) or next(filter(None, loose), {})
        if len(set(matches.values())) > 1:
            raise DataError(
                f"{source} has the class {name!r}, which could be {' or '.join(map(repr, matches))}. "
                "Spell it as one of them."
            )
        if matches:
            labels[name] = next(iter(matches.values()))
    return labels


def parse_entry(text: str) -> Entry:
    """Parse NAME or NAME=VALUE."""
    name, _, given = text.rpartition("=")
    value = parse_value(given) if name else None
    return tidy_name(text if value is None else name), value


def _cells(line: str, delimiter: str) -> list[str]:
    row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell for cell in map(tidy_name, row) if cell]


def _has_value(cells: Iterable[str]) -> bool:
    return any(parse_value(cell) is not None for cell in cells)


def _split_number(line: str) -> tuple[int | None, str]:
    """The number that is the line's first or last word, if there is one, and its other words."""
    words = re.sub(f'[{_DELIMITERS}":)=]', " ", line).split()
    for index in (0, -1) if len(words) > 1 else ():
        if isinstance(number := parse_value(words[index]), int):
            del words[index]
            return number, " ".join(words)
    return None, line


def _best_readings(lines: Sequence[str]) -> list[list[Entry]]:
    """Read the lines as NAME=VALUE, and as CSV in either order. Returns the readings that give the most values."""
    readings = [list(map(parse_entry, lines))]
    for delimiter in _DELIMITERS:
        rows = [_cells(line, delimiter) or [""] for line in lines]
        # Under a heading of more than two columns, the further ones are remarks, unless they hold numbers.
        if any(len(row) > 2 and not _has_value(row) for row in rows):
            rows = [row if _has_value(row[2:]) else row[:2] for row in rows]
        readings.append([(row[0], parse_value(",".join(row[1:]))) for row in rows])
        readings.append([(row[-1], parse_value(",".join(row[:-1]))) for row in rows])
    counts = [sum(value is not None for _, value in entries) for entries in readings]
    return [entries for entries, count in zip(readings, counts, strict=True) if 0 < count == max(counts)]


def _names_with_values(path: Path, lines: Sequence[str], readings: Sequence[list[Entry]]) -> list[Entry]:
    """Choose among `_best_readings`. The lines above the first value are a title and a heading."""
    entries = readings[0]
    start = next(index for index, (_, value) in enumerate(entries) if value is not None)
    unread = [line for line, (_, value) in zip(lines[start:], entries[start:], strict=True) if value is None]
    # The line above is a mistyped class if it has a number, or lies below the heading.
    below_heading = any(name.lower() in ("name", "class") for name, _ in entries[:start][:-1])
    if start and (below_heading or _split_number(lines[start - 1])[0] is not None):
        unread.append(lines[start - 1])
    if unread := [line for line in unread if line != IGNORED]:
        raise DataError(f"{path} gives values for its classes, but none can be read in {unread[0]!r}. {_FIX}")
    # With numbers for names, only a heading such as Roboflow's `Pixel Value, Class` tells the columns apart.
    fit_heading = [reading for reading in readings if start and "value" not in reading[start - 1][0].lower()]
    if len(readings) > 1 and readings[1][start:] != entries[start:] and len(fit_heading) != 1:
        raise DataError(f"{path} has numbers in both columns. Add the heading `name,value` or `value,name`.")
    return (fit_heading or readings)[0][start:]


def _names_only(path: Path, lines: Sequence[str]) -> list[str]:
    """Every line is a class, since nothing tells a title from a name. A single line may list them all."""
    if len(lines) == 1:
        return _cells(lines[0], ",")
    # Read as names, `2 weed` and `2,weed,green` would go to the wrong values. But `grade 2` is a name.
    numbered = {rest: number for number, rest in map(_split_number, lines) if number is not None}
    all_numbered = len(numbered) > 1 and len(numbered) >= len(lines) - (0 in numbered.values())
    valued = [line for line in lines for sign in _DELIMITERS if sign in line and _has_value(_cells(line, sign))]
    if all_numbered or valued:
        raise DataError(
            f"{path} is no list of names, with or without values: see {(valued or lines)[-1][:80]!r}. {_FIX}"
        )
    # A spreadsheet may add quotes and empty cells. A name may hold a comma.
    tables = ([_cells(line, delimiter) for line in lines] for delimiter in _DELIMITERS)
    columns = ([row[0] for row in rows] for rows in tables if all(len(row) == 1 for row in rows))
    return min(columns, key=lambda names: len("".join(names)), default=list(map(tidy_name, lines)))


def _labelmap(path: Path, lines: Sequence[str]) -> list[Entry] | None:
    """Read lines of the form NAME:COLOUR:PARTS:ACTIONS. None if no line has it."""
    rows = [line.split(":") for line in lines if not line.startswith("#")]
    fits = [len(row) == 4 and (not row[1].strip() or parse_value(row[1]) is not None) for row in rows]
    if not any(fits):
        return None
    if not all(fits):
        raise DataError(
            f"{path} has the line {':'.join(rows[fits.index(False)])!r}. Write each as `weed:250,50,83::`."
        )
    return [(tidy_name(name), parse_value(colour)) for name, colour, _, _ in rows]


def _entries(path: Path) -> list[Entry]:
    lines = [line.strip() for line in read_text(path).splitlines()]
    # Drop empty rows and comments. `#1 grade` is a name.
    if not (lines := [line for line in lines if line.strip(_DELIMITERS + ' "') and line.split()[0].strip("#")]):
        return []
    if len(lines) > _MAX_LINES or sum(map(len, lines)) > _MAX_LETTERS:
        raise DataError(f"{path}, of {len(lines):,} lines, is too long for a list of classes. {_FIX}")
    for line in lines:
        if line.count('"') % 2 and ',"' in f",{line}".replace(" ", ""):
            raise DataError(f'{path} has a " that is not closed in {line!r}. {_FIX}')
    if entries := _labelmap(path, lines):
        return entries
    if readings := _best_readings(lines):
        return _names_with_values(path, lines, readings)
    return [(name, None) for name in _names_only(path, lines)]


def read_class_file(path: Path) -> dict[str, Value | None]:
    """Each class's value in the masks, or None for all if the file has only names. `# ` starts a comment."""
    if path.suffix.lower() in (".json", ".yaml", ".yml", ".xml", ".xlsx"):
        raise DataError(f"{path} is not a list of classes. {_FIX}")
    with parsing(path, "a list of classes"):
        entries = [entry for entry in _entries(path) if entry != (IGNORED, None)]
    if not entries:
        raise DataError(f"{path} lists no classes. {_FIX}")
    if (bad := first_bad_name(name for name, _ in entries)) is not None:
        raise DataError(f"{path} has the name {bad!r}, which is empty, repeated or unprintable. Name each once.")
    if len({value is None for _, value in entries}) > 1:
        raise DataError(f"{path} gives a value for only some classes. Give one for all, or for none.")
    if entries[-1] == ("Total", sum(value for _, value in entries[:-1] if isinstance(value, int))):
        raise DataError(f"{path} ends with a total of its values, which is no class. Remove that line.")
    return dict(entries)
