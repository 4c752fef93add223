"""Recognise an output folder, so that its pictures are never read as data."""

import json
from pathlib import Path
from typing import Any

FORMAT = "mmseg-vbll-outputs"
FOLDERS = ("labels", "maps", "panels", "review", "records", "plots")
#: Where a run keeps the files that a user has changed.
EDITS = "your_edits"


def read_run(folder: Path) -> dict[str, Any]:
    """The folder's run.json, or {} if it has none that we wrote."""
    try:
        run = json.loads((folder / "run.json").read_bytes())
        return run if run["format"] == FORMAT else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}
