"""The time of `decide` on a run whose rows are repeated to 100,000."""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

from mmseg_vbll.decisions import draw_audit
from mmseg_vbll.io.tables import format_table
from mmseg_vbll.runs.folder import RunFolder
from mmseg_vbll.runs.score_table import RECORDED_SCORES, ScoreTable

_ROWS, _AUDITED = 100_000, 50


def _seconds(*arguments: object) -> str:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "mmseg_vbll", *map(str, arguments)], check=True, capture_output=True)
    return f"{time.perf_counter() - start:.1f}"


def times(run: RunFolder, work: Path) -> Iterator[list[str]]:
    shutil.rmtree(root := work / "large_run", ignore_errors=True)
    large, columns = shutil.copytree(run.root, root / "run"), run.table.columns
    copies = [f"copy_{index}" for index in range(_ROWS - len(run.table.names))]
    repeated = {name: list(islice(cycle(values), _ROWS)) for name, values in columns.items()}
    table = ScoreTable(repeated | dict(name=columns["name"] + copies))
    (large / RECORDED_SCORES).write_text(table.as_json(), "utf-8")
    (large / "scores.csv").write_text(table.as_csv(None), "utf-8")
    sources = run.stored["sources"] | {
        name: str(run.source(run.table.names[0]).with_stem(name)) for name in copies
    }
    (large / "run.json").write_text(json.dumps(run.stored | dict(sources=sources, images=_ROWS)))
    (root / "masks").mkdir()
    audited = [run.table.names[index] for index in draw_audit(len(run.table.names), _AUDITED)]
    for name in audited:
        shutil.copy(Path(run.stored["settings"]["labels"]) / f"{name}.png", root / "masks")
    marks = format_table(["name", "mark"], ([name, "good"] for name in audited))
    (root / "marks.csv").write_text(marks, "utf-8")
    yield ["Command", "Seconds"]
    yield ["`--version`, which is the start alone", _seconds("--version")]
    yield ["`decide` with marks", _seconds("decide", large, "--random-sample", "--labels", root / "marks.csv")]
    yield [
        "`decide` with masks",
        _seconds("decide", large, "--random-sample", "--labels", root / "masks", "--min-dice", 0.5),
    ]
