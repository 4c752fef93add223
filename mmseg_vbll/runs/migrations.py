"""What runs of version 0.1.0 did not store, from what they did."""

import json
import re
from collections.abc import Mapping
from typing import Any

from mmseg_vbll.decisions import background_of
from mmseg_vbll.errors import DataError
from mmseg_vbll.runs.run_files import RunFiles
from mmseg_vbll.runs.score_table import ScoreTable, ranked_rows


def background_of_run(run: Mapping[str, Any]) -> int | None:
    """Where run.json does not state it, the mask values that it stores tell."""
    if "background" in run:
        return run["background"]
    labels = run["masks"]["format"]["encoding"]["labels"] if run.get("masks") else ()
    return background_of(run["classes"], next((label for value, label in labels if value == 0), None))


def scores_of_earlier_run(files: RunFiles) -> ScoreTable:
    """From each image's record. Only the page says which images the run ended with, and which are unfamiliar."""
    path = files.root / "index.html"
    found = path.is_file() and re.search(r'(?:id="run">|const run = )({.*})', path.read_text("utf-8"))
    page = json.loads(found[1]) if found else dict(images=[])
    shown = {name: dict(zip(page["columns"], values, strict=True)) for name, _, values, _ in page["images"]}
    records = list(filter(None, map(files.read_record, shown)))
    if len(records) != files.run["images"]:
        raise DataError(
            f"{files.root} has lost some of its records. Run `mmseg-vbll predict` again to restore them."
        )
    rows = ranked_rows(records)
    for record, scores in rows:
        if (unfamiliar := shown[record.name].get("unfamiliar")) is not None:
            scores["unfamiliar"] = unfamiliar
    return ScoreTable.of(rows, files.run["classes"])
