"""The time of `decide` on a run whose rows are repeated to 100,000."""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from mmseg_vbll.files.tables import Table, format_table
from mmseg_vbll.outputs.finished_run import FinishedRun

_ROWS, _AUDITED = 100_000, 50


def _seconds(*arguments: object) -> str:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "mmseg_vbll", *map(str, arguments)], check=True, capture_output=True)
    return f"{time.perf_counter() - start:.1f}"


def times(run: FinishedRun, work: Path) -> Iterator[list[str]]:
    shutil.rmtree(root := work / "large_run", ignore_errors=True)
    large, table = shutil.copytree(run.root, root / "run"), Table.read(run.root / "scores.csv")
    copies = {f"copy_{i}": table.rows[i % len(table.rows)] for i in range(_ROWS - len(table.rows))}
    rows = table.rows + [[name, *row[1:]] for name, row in copies.items()]
    (large / "scores.csv").write_text(format_table(table.header, rows), "utf-8")
    sources = run.about["sources"] | {name: str(run.source(run.names[0]).with_stem(name)) for name in copies}
    (large / "run.json").write_text(json.dumps(run.about | dict(sources=sources, images=_ROWS)))
    (root / "masks").mkdir()
    for name in run.names[:_AUDITED]:
        shutil.copy(Path(run.about["settings"]["labels"]) / f"{name}.png", root / "masks")
    marks = format_table(["name", "mark"], ([name, "good"] for name in run.names[:_AUDITED]))
    (root / "marks.csv").write_text(marks, "utf-8")
    yield ["Command", "Seconds"]
    yield ["`--version`, which is the start alone", _seconds("--version")]
    yield ["`decide` with marks", _seconds("decide", large, "--labels", root / "marks.csv")]
    yield ["`decide` with masks", _seconds("decide", large, "--labels", root / "masks", "--min-dice", 0.5)]
