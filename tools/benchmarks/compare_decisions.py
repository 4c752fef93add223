"""How well `expected_dice`, `unfamiliar`, `pick` and `decide` do. It can be interrupted, and run again.

python tools/benchmarks/compare_decisions.py data
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from pathlib import Path

import torch

from deciding import audits, large_run, picking
from deciding.tasks import AERIAL, CAMVID, CELLS, KVASIR, road_scenes, scored_run
from mmseg_vbll.decisions import is_unfamiliar_run
from mmseg_vbll.fitting.feature_cache import cached_features


def _runs(data: Path, work: Path) -> audits.Runs:
    return {
        name: task.run(data, work, split) for task in (KVASIR, CAMVID, AERIAL) for split, name in task.runs.items()
    }


def _familiarity(data: Path, work: Path) -> audits.Rows:
    yield ["Model of", "Run", "Images", "`unfamiliar`", "The run gets a warning"]
    for task in (KVASIR, CELLS, CAMVID, AERIAL):
        model, runs = task.fitted(data, work), {name: task.run(data, work, s) for s, name in task.runs.items()}
        for kind in ("anomaly", "obstacle") if task is CAMVID else ():
            images = road_scenes(data, kind, work)
            runs[f"Road {kind} scenes"] = scored_run(model, images, None, work / task.name / "runs" / kind)
        held_out = torch.load(model[1], weights_only=True)["state_dict"]["scorers.FamiliarityScorer.unfamiliarity"]
        for name, run in runs.items():
            warned = "yes" if is_unfamiliar_run(run.table.numbers("unfamiliarity"), held_out) else "no"
            yield [
                task.runs["test"],
                name,
                str(len(run.table.names)),
                f"{run.table.numbers('unfamiliar').mean():.1%}",
                warned,
            ]


_TABLES: dict[str, Callable[[Path, Path], Iterator[list[str]]]] = dict(
    dice=lambda data, work: audits.correlations(_runs(data, work)),
    acceptance=lambda data, work: audits.acceptance(_runs(data, work)),
    skipping=lambda data, work: audits.skipping(_runs(data, work)),
    rules=lambda data, work: audits.rules(_runs(data, work)),
    areas=lambda data, work: audits.areas(_runs(data, work)),
    unfamiliar=_familiarity,
    picking=lambda data, work: picking.gains([KVASIR], data, work),
    time=lambda data, work: large_run.times(CAMVID.run(data, work, "test"), work),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="holds camvid, dubai, nuclei, polyps and road_unknowns")
    parser.add_argument("--work", type=Path, default=Path("work_dirs/decisions"), help="keeps models and runs")
    parser.add_argument("--only", nargs="+", choices=_TABLES, default=list(_TABLES))
    options = parser.parse_args()
    for name in options.only:
        with cached_features(options.work / "tokens"), redirect_stdout(sys.stderr):
            header, *rows = _TABLES[name](options.data, options.work.absolute())
        print(f"| {' | '.join(header)} |\n|---|" + "---:|" * (len(header) - 1))
        print("".join(f"| {' | '.join(row)} |\n" for row in rows), flush=True)


if __name__ == "__main__":
    main()
