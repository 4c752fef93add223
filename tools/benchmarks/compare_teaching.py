"""Compare `teach` with `fit` on whole masks, and its questions with other ways to choose. A run can be resumed."""

import argparse
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from clicking import new_class, rules
from clicking.trial import fitted_on_masks, open_trial
from epistemic.data_sets import DATA_SETS, POOLS, DataSet
from mmseg_vbll.fitting.feature_cache import cached_features
from mmseg_vbll.io.atomic import write_text

#: For each data set, what each seed measured.
Results = dict[str, list[dict[str, Any]]]
Rows = Iterator[list[str]]

_CURVES = dict(
    default="`teach`",
    margin="Least margin",
    balanced="Random, as many of each class",
    random="Random",
    wrong="`teach`, a tenth of the answers wrong",
)


def _measure_rules(data_set: DataSet, seed: int, data: Path, work: Path) -> dict[str, Any]:
    pools, test = data_set.pools(data)
    reference = fitted_on_masks(data_set, pools[seed], work / f"frozen-20-{seed}")
    with open_trial(data_set, seed, pools[seed], test) as trial:
        return rules.measure(trial) | dict(masks=trial.miou(trial.predicted(reference)))


def _measure_new_class(data_set: DataSet, seed: int, data: Path, work: Path) -> dict[str, Any]:
    pools, test = data_set.pools(data)
    (ordered, pool), (_, test) = (new_class.with_last(data_set, examples) for examples in (pools[seed], test))
    with open_trial(ordered, seed, pool, test) as trial:
        session = new_class.taught_without_last(trial, rules.COUNT)
        in_session = new_class.add_last(trial, session, trial.shown(session))
    fitted = fitted_on_masks(*new_class.without_last(ordered, pool), work / f"without-{seed}")
    with open_trial(ordered, seed, pool, test, fitted) as trial:
        from_model = new_class.add_last(
            trial, trial.session(classes=ordered.classes[:-1]), trial.predicted(fitted)
        )
    return dict(in_session=in_session, from_model=from_model)


def _mean(seeds: Sequence[dict[str, Any]], name: str, count: int | None = None) -> float:
    return float(np.mean([seed[name] if count is None else seed[name][str(count)] for seed in seeds]))


def _rule_rows(results: Results) -> Rows:
    def row(title: str, cell: Callable[[list[dict[str, Any]]], str]) -> list[str]:
        return [title, *map(cell, results.values())]

    def to_match(seeds: list[dict[str, Any]], name: str) -> str:
        enough = (n for n in rules.STEPS if _mean(seeds, name, n) >= _mean(seeds, "random", rules.COUNT))
        return str(next(enough, f"over {rules.COUNT}"))

    def covered(seeds: list[dict[str, Any]], column: int) -> str:
        looks = np.concatenate([seed["intervals"] for seed in seeds])
        return f"{((looks[:, 0] <= looks[:, column]) & (looks[:, column] <= looks[:, 1])).sum()} of {len(looks)}"

    yield ["mIoU", *results]
    yield row("`fit` on 20 whole masks", lambda seeds: f"{_mean(seeds, 'masks'):.1f}")
    yield row(
        f"`teach`'s saved model, {rules.COUNT} answers",
        lambda seeds: f"{_mean(seeds, 'saved'):.1f} ({_mean(seeds, 'saved') / _mean(seeds, 'masks'):.0%})",
    )
    for name, title in _CURVES.items():
        yield [
            title,
            *(", ".join(f"{_mean(seeds, name, n):.1f}" for n in rules.SHOWN) for seeds in results.values()),
        ]
    yield row("Answers that match 400 random ones: `teach`", lambda seeds: to_match(seeds, "default"))
    yield row("The same, least margin", lambda seeds: to_match(seeds, "margin"))
    yield row("Intervals that hold what they estimate", lambda seeds: covered(seeds, 2))
    yield row("Intervals that hold the latest model's accuracy", lambda seeds: covered(seeds, 3))


def _new_class_rows(results: Results) -> Rows:
    yield ["Five strokes of a new class", "Old classes' mIoU", "The worst seed's", "New class's IoU"]
    for name, seeds in results.items():
        for key, title in dict(in_session=f"after {rules.COUNT} answers", from_model="`--from` 20 masks").items():
            changes, ious = np.transpose([seed[key] for seed in seeds])
            cells = f"{changes.mean():+.1f}", f"{changes.min():+.1f}", f"{ious.mean():.0f}"
            yield [f"{name}, {new_class.ADDED[name]}, {title}", *cells]


_PARTS = {
    "rules": (_measure_rules, _rule_rows, ("polyps", "camvid", "dubai", "nuclei")),
    "new-class": (_measure_new_class, _new_class_rows, tuple(new_class.ADDED)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds polyps, camvid, dubai and nuclei")
    parser.add_argument("--work", type=Path, default=Path("work_dirs/epistemic"), help="compare_epistemic.py's")
    parser.add_argument("--only", nargs="+", choices=list(_PARTS), default=list(_PARTS))
    options = parser.parse_args()
    work = options.work.resolve()
    for part in options.only:
        measure, rows_of, names = _PARTS[part]
        results: Results = {name: [] for name in names}
        for seed in range(POOLS):
            for name in names:
                if not (path := work / name / f"teach-{part}-{seed}.json").exists():
                    with cached_features(work / "tokens"):
                        write_text(path, json.dumps(measure(DATA_SETS[name], seed, options.data, work / name)))
                results[name].append(json.loads(path.read_text()))
        header, *rows = rows_of(results)
        print("\n" + "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows]))


if __name__ == "__main__":
    main()
