"""Compare the epistemic map with the real disagreement of models from disjoint images. A run can be resumed."""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from epistemic import models
from epistemic.data_sets import DATA_SETS, DataSet, save, spread
from epistemic.measure import HEADER, Outputs, comparison, outputs_of
from epistemic.planted import PLANTED, planted_splits
from mmseg_vbll.fitting.feature_cache import cached_features
from mmseg_vbll.fitting.forecast import LearningCurve

Rows = Iterator[list[str]]


def _frozen_outputs(data_set: DataSet, count: int, data: Path, work: Path) -> list[Outputs]:
    (pools, test), outputs = data_set.pools(data), []
    for index, pool in enumerate(pools):
        root = work / data_set.name / f"frozen-{count}-{index}"
        save(spread(pool, count), root / "data")
        outputs.append(outputs_of(models.frozen(data_set.classes, root), test))
    return outputs


def _frozen(data_sets: Sequence[DataSet], data: Path, work: Path) -> Rows:
    yield ["Frozen DINOv2", *HEADER]
    for data_set in data_sets:
        for count in data_set.sizes:
            yield [f"{data_set.name}, {count}", *comparison(_frozen_outputs(data_set, count, data, work))]


def _forecast(data_sets: Sequence[DataSet], data: Path, work: Path) -> Rows:
    yield ["NLL gained on the test images", "Forecast", "Real"]
    for data_set in data_sets:
        for few, many in zip(data_set.sizes, data_set.sizes[1:], strict=False):
            before, after = (_frozen_outputs(data_set, count, data, work) for count in (few, many))
            curves = [LearningCurve(model.nll, float(model.epistemic.mean())) for model in before]
            forecast = np.mean([curve.nll - curve.nll_with(many / few) for curve in curves])
            real = np.mean([model.nll for model in before]) - np.mean([model.nll for model in after])
            yield [f"{data_set.name}, {few} to {many}", f"{forecast:.3f}", f"{real:.3f}"]


def _trained(data_sets: Sequence[DataSet], data: Path, work: Path) -> Rows:
    yield [f"ResNet-18, {models.TRAINED_IMAGES} images", *HEADER]
    for data_set in (data_set for data_set in data_sets if data_set.name in ("polyps", "camvid")):
        pools, test = data_set.pools(data)
        for kind in models.TRAINED_KINDS:
            networks = (
                models.trained(kind, data_set, pool, work / data_set.name / f"trained-{seed}", seed)
                for seed, pool in enumerate(pools)
            )
            outputs = [outputs_of(network, list(map(models.halved, test))) for network in networks]
            yield [f"{data_set.name}, {kind}", *comparison(outputs)]


def _planted(data_sets: Sequence[DataSet], data: Path, work: Path) -> Rows:
    yield ["Random labels, rare class", "AUROC of epistemic ÷ total"]
    for data_set in (data_set for data_set in data_sets if data_set.name in PLANTED):
        (pools, test), root = data_set.pools(data), work / data_set.name / "planted-0"
        for split, examples in planted_splits(data_set, pools[0]).items():
            save(examples, root / "data" / split)
        outputs = outputs_of(models.frozen(data_set.classes, root), test)
        noisy, rare = (outputs.labels == data_set.classes.index(name) for name in PLANTED[data_set.name])
        shares = outputs.epistemic / outputs.total.clip(1e-12)
        auroc = roc_auc_score(rare[noisy | rare], shares[noisy | rare])
        yield [f"{data_set.name}: {', '.join(PLANTED[data_set.name])}", f"{auroc:.2f}"]


_PARTS = dict(frozen=_frozen, forecast=_forecast, planted=_planted, trained=_trained)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds polyps, camvid, dubai, nuclei, retina and exports/coco")
    parser.add_argument("--work", type=Path, default=Path("work_dirs/epistemic"))
    parser.add_argument("--only", nargs="+", choices=list(_PARTS), default=list(_PARTS))
    parser.add_argument("--sets", nargs="+", choices=list(DATA_SETS), default=list(DATA_SETS))
    options = parser.parse_args()
    work, data_sets = options.work.resolve(), [DATA_SETS[name] for name in options.sets]
    with cached_features(work / "tokens"):
        tables = [list(_PARTS[part](data_sets, options.data, work)) for part in options.only]
    for header, *rows in tables:
        lines = [header, ["---"] * len(header), *rows]
        print("\n" + "\n".join(f"| {' | '.join(cells)} |" for cells in lines))


if __name__ == "__main__":
    main()
