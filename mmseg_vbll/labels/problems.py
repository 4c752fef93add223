"""Report many problems in one message."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from mmseg_vbll.errors import DataError

_SHOWN_FILES = 10
_SHOWN_PROBLEMS = 3


def format_list(things: Iterable[object]) -> str:
    """Join the first ten with commas, and count the rest."""
    names = list(map(str, things))
    more = f" and {len(names) - _SHOWN_FILES} more" if len(names) > _SHOWN_FILES else ""
    return ", ".join(names[:_SHOWN_FILES]) + more


def summarise(problems: Sequence[str]) -> list[str]:
    """Keep the first few problems that end in the same advice, and count the rest."""
    kinds = defaultdict(list)
    for problem in problems:
        kinds[re.split(r"\. (?=[A-Z])", problem)[-1]].append(problem)
    lines = []
    for alike in kinds.values():
        more = len(alike) - _SHOWN_PROBLEMS
        lines += alike if more < 2 else [*alike[:_SHOWN_PROBLEMS], f"… and {more:,} more of this kind."]
    return lines


def refuse(problems: Sequence[str], advice: str = "") -> None:
    """Raise one DataError that lists the problems, if there are any."""
    if problems:
        count = "1 problem" if len(problems) == 1 else f"{len(problems)} problems"
        lines = [f"The data has {count}:", *(f"- {text}" for text in summarise(problems)), advice]
        raise DataError("\n".join(lines).strip())
