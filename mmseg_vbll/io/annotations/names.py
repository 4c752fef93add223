"""Compare class names, and match an export's to a model's."""

import re
import unicodedata
from collections.abc import Mapping, Sequence

from mmseg_vbll.errors import DataError

BACKGROUND = "background"
#: labelme's name for what has no label.
IGNORED = "__ignore__"


def tidy(name: str) -> str:
    """With one plain space for any that tools and word processors write. A line break within it stays."""
    return re.sub(r"[^\S\n\r]+", " ", re.sub("[\u200b\ufeff]", "", name).strip())


def name_key(name: str) -> str:
    """A name without its case, and with spaces, hyphens and underscores alike. But -1 is not 1, nor A- A."""
    key = re.sub(r"(?<=\w)[ _-]+(?=\w)", " ", unicodedata.normalize("NFKC", tidy(name)).casefold().strip(" _"))
    return BACKGROUND if key == "bg" else key


def is_background(name: str) -> bool:
    return name_key(name) == BACKGROUND


def is_ignored(name: str) -> bool:
    return name == IGNORED


def match_names(names: Sequence[str], known: Sequence[Mapping[str, int]], source: object) -> dict[str, int]:
    """The label of each name that is in one of the `known` tables. Earlier tables and exact spellings win."""
    matched = {}
    for name in names:
        exact = ({name: table[name]} for table in known if name in table)
        loose = ({own: table[own] for own in table if name_key(own) == name_key(name)} for table in known)
        found = next(exact, None) or next(filter(None, loose), {})
        if len(set(found.values())) > 1:
            raise DataError(
                f"{source} has the class {name!r}, which could be {' or '.join(map(repr, found))}. "
                "Spell it as one of them."
            )
        if found:
            matched[name] = next(iter(found.values()))
    return matched
