"""How good objects are, whether their promises hold, and what they cost. It can be interrupted, and run again.

python tools/benchmarks/compare_objects.py data
"""

import argparse
import functools
import sys
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from pathlib import Path

from counting import audits, cost, quality
from counting.tasks import TASKS, Case
from mmseg_vbll.fitting.feature_cache import cached_features

_COUNTED = [TASKS[name] for name in ("polyps", "nuclei", "dubai", "roads")]
# What the weights of `confidence` are fitted on: a task, a split that is no test, and classes.
_FOR_WEIGHTS = (
    ("polyps", "val", ["polyp"]),
    ("nuclei", "val", ["nucleus"]),
    ("dubai", "val", ["building", "vegetation", "water"]),
    ("roads", "known", ["car", "pedestrian", "sign"]),
)


@functools.cache
def _cases(data: Path, work: Path) -> list[Case]:
    return [case for task in _COUNTED for split in task.runs for case in task.cases(data, work, split)]


_TABLES: dict[str, Callable[[Path, Path], quality.Rows]] = dict(
    objects=lambda *folders: quality.objects(_cases(*folders)),
    vessels=lambda data, work: quality.thin_things(*TASKS["retina"].cases(data, work, "test")),
    confidence=lambda *folders: quality.confidence(_cases(*folders)),
    drafts=lambda *folders: quality.drafts(_cases(*folders)[:-1]),
    audits=lambda *folders: audits.images(_cases(*folders)),
    scenes=audits.scenes,
    time=cost.beside_predict,
    growth=lambda *_: cost.in_one_scene(),
    weights=lambda data, work: quality.weights(
        [case for name, split, classes in _FOR_WEIGHTS for case in TASKS[name].cases(data, work, split, classes)]
    ),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="holds the data sets, as in docs/results.md")
    parser.add_argument("--work", type=Path, default=Path("work_dirs/objects"), help="keeps models and runs")
    parser.add_argument("--only", nargs="+", choices=_TABLES, default=list(_TABLES))
    options = parser.parse_args()
    for name in options.only:
        cache = nullcontext() if name == "time" else cached_features(options.work / "tokens")
        with cache, redirect_stdout(sys.stderr):
            header, *rows = _TABLES[name](options.data, options.work.absolute())
        print(f"| {' | '.join(header)} |\n|---|" + "---:|" * (len(header) - 1))
        print("".join(f"| {' | '.join(row)} |\n" for row in rows), flush=True)


if __name__ == "__main__":
    main()
