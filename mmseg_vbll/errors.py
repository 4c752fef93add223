"""Errors that a user can fix. Each message names the thing, the cause and the fix."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

_SHOWN_ITEMS, _SHOWN_PROBLEMS = 10, 3


class VBLLError(Exception):
    """Base of the errors that the command line prints without a traceback."""


class ConfigError(VBLLError, ValueError):
    """A setting is wrong or missing."""


class CheckpointError(VBLLError, ValueError):
    """A checkpoint cannot be read, or does not fit the model."""


class DataError(VBLLError, ValueError):
    """An input file or an output folder cannot be used."""


class TrainingError(VBLLError, RuntimeError):
    """Training cannot go on. The checkpoints that it has saved are whole."""


class InstallError(VBLLError, ImportError):
    """A package is missing, or clashes with another."""


def format_list(items: Iterable[object]) -> str:
    """Join the first ten with commas, and count the rest."""
    names = list(map(str, items))
    more = f" and {len(names) - _SHOWN_ITEMS} more" if len(names) > _SHOWN_ITEMS else ""
    return ", ".join(names[:_SHOWN_ITEMS]) + more


def _abridge(problems: Sequence[str]) -> list[str]:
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
        lines = [f"The data has {count}:", *(f"- {text}" for text in _abridge(problems)), advice]
        raise DataError("\n".join(lines).strip())
