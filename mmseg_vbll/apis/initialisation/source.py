"""Fill in the config template, formatting each value as readable Python source."""

from collections.abc import Mapping
from pathlib import Path
from string import Template
from typing import Any

_WIDTH = 110


class Code(str):
    """Source text that is written unquoted. As a dict's key, it becomes the first argument of `dict(…)`."""


def _quoted(text: str) -> str:
    # mmengine would expand {{…}} even inside a string.
    escaped = repr("'\"" + text)[4:-1].replace("\\'", "'").replace('"', '\\"').replace("{", "\\x7b")
    return f'"{escaped}"'


def as_source(value: Any, indent: int = 0) -> str:
    if isinstance(value, str):
        return value if isinstance(value, Code) else _quoted(value)
    if not isinstance(value, dict | list):
        return repr(value)
    if isinstance(value, dict):
        opening, closing = "dict(", ")"
        parts = [
            key if isinstance(key, Code) else f"{key}={as_source(item, indent + 4)}" for key, item in value.items()
        ]
    else:
        opening, closing, parts = "[", "]", [as_source(item, indent + 4) for item in value]
    line = ", ".join(parts)
    if "\n" not in line and indent + len(line) + 25 <= _WIDTH:
        return opening + line + closing
    lines = [f"{part}," for part in parts]
    if isinstance(value, list) and not any(isinstance(item, dict | Code) for item in value):
        per_line = max(1, (_WIDTH - indent - 4) // (max(map(len, lines)) + 1))
        lines = [" ".join(lines[first : first + per_line]) for first in range(0, len(lines), per_line)]
    body = "".join(f"{' ' * (indent + 4)}{line}\n" for line in lines)
    return f"{opening}\n{body}{' ' * indent}{closing}"


def config_source(values: Mapping[str, Any]) -> str:
    lines = Path(__file__).with_name("config.py.in").read_text(encoding="utf-8").splitlines(keepends=True)
    filled = []
    for line in lines:
        template, indent = Template(line), len(line) - len(line.lstrip(" "))
        filled.append(template.substitute({name: as_source(value, indent) for name, value in values.items()}))
    return "".join(filled)
