"""JSON files that state their format and its version, such as run.json and rule.json."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.text_files import MEBIBYTE, parsing, read_text


@dataclass(frozen=True)
class VersionedJson:
    """One kind of file.

    Attributes:
        format: the value of its key `format`, or None if it has no such key.
        version: the version that is written, and the newest that is read.
        kind: what messages call it, such as "a rule".
        advice: what to do about a file of another format.
        version_key: the key of the version.
        max_bytes: a larger file is refused unread.
    """

    format: str | None
    version: int
    kind: str
    advice: str = "Move it away."
    version_key: str = "format_version"
    max_bytes: int = 256 * MEBIBYTE

    def dumps(self, content: Mapping[str, Any], indent: int | None = 2) -> str:
        """The file's text. `content` may state an older version. With `indent=None` it has no spaces."""
        envelope = ({"format": self.format} if self.format else {}) | {self.version_key: self.version}
        return json.dumps({**envelope, **content}, indent=indent, separators=None if indent else (",", ":")) + "\n"

    @contextmanager
    def reading(self, path: Path) -> Iterator[dict[str, Any]]:
        """Yield the file's content. Raises DataError if it is damaged, of another format or of a newer version.

        Take the content apart inside the `with` block, where a missing key or a wrong type counts as damage.
        """
        with parsing(path, self.kind):
            content = json.loads(read_text(path, self.max_bytes))
            if content.get("format") != self.format:
                raise DataError(f"{path} is not {self.kind}. {self.advice}")
            if content[self.version_key] > self.version:
                raise DataError(f"{path} is from a newer mmseg-vbll. Upgrade mmseg-vbll.")
            yield content
