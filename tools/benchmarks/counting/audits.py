"""Whether the promises of `decide` hold, over many random audits of images and of one scene's windows."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from PIL import Image

from counting.quality import Rows
from counting.tasks import TASKS, VOID, Case, opened
from mmseg_vbll import apis
from mmseg_vbll.io.geotiff import Grid, geotiff_writer
from mmseg_vbll.objects.matching import labelled_objects
from mmseg_vbll.runs.area_table import audited_shares
from mmseg_vbll.runs.folder import RunFolder
from mmseg_vbll.runs.object_audit import decide_objects
from mmseg_vbll.runs.object_tables import ObjectDecisions
from mmseg_vbll.runs.object_verdicts import ClassVerdict, judge_objects
from mmseg_vbll.runs.verdicts import Verdict
from mmseg_vbll.runs.windows import WindowedRun
from quality.data_sets import dubai_labels, pairs_in

AUDITS, RISK = 500, 0.1


def _samples(names: Sequence[str], count: int) -> Iterator[list[str]]:
    rng = np.random.default_rng(0)
    return (sorted(rng.choice(names, count, replace=False).tolist()) for _ in range(AUDITS))


def _false_and_accepted(decided: ObjectDecisions, real: dict[str, set[int]]) -> tuple[int, int]:
    accepted = [
        n in real[name]
        for name, each in decided.outcomes.items()
        for n, letter in enumerate(each, 1)
        if letter == "a"
    ]
    return len(accepted) - sum(accepted), len(accepted)


def _covers(low: Any, high: Any, truth: Any) -> Any:
    """NaN where no interval is given."""
    return np.where(np.isnan(low), np.nan, (low <= truth) & (truth <= high))


def _constant_width(predicted: np.ndarray, truth: np.ndarray, audited: np.ndarray, most: np.ndarray) -> float:
    """The mean width of the conformal interval that allows every image the same error."""
    error = np.sort(np.abs(truth - predicted)[audited])[math.ceil(0.9 * (audited.sum() + 1)) - 1]
    return float((np.minimum(predicted + error, most) - np.maximum(predicted - error, 0))[~audited].mean())


def images(cases: Sequence[Case]) -> Rows:
    """An image's intervals have their coverage, and their width relative to a constant error's."""
    yield [
        "Run",
        "Audited",
        "Accepted",
        "False among them",
        "An image's count",
        "Its area",
        "Total: covered, width",
    ]
    for case in cases:
        run, label, names, rows = case.run, case.label, case.run.table.names, []
        verdicts = [case.verdicts[name][label] for name in names]
        real = {name: {*verdict.real} for name, verdict in zip(names, verdicts, strict=True)}
        truth = np.array([(verdict.labelled, verdict.pixels) for verdict in verdicts]).T
        predicted = np.array(
            [(len(each), sum(found.pixels for found in each)) for each in map(run.objects, names)]
        ).T
        most, count = (
            np.array([np.full(len(names), np.inf), run.table.numbers("pixels")]),
            min(50, 3 * len(names) // 5 + 1),
        )
        for sample in _samples(names, count):
            result, decided = decide_objects(run, {name: case.verdicts[name] for name in sample}, RISK, "")
            audited, (total,), (false, accepted) = (
                np.isin(names, sample),
                result.totals.values(),
                _false_and_accepted(decided, real),
            )
            bounds = np.array([decided.intervals[name, label] for name in names]).T
            low, high = bounds[::2], bounds[1::2]
            row = [accepted / predicted[0, ~audited].sum(), false / max(accepted, 1)]
            row += [*((low <= truth) & (truth <= high))[:, ~audited].mean(1), *(high - low)[:, ~audited].mean(1)]
            row += [_constant_width(predicted[at], truth[at], audited, most[at]) for at in range(2)]
            rows.append(
                [*row, _covers(total.low, total.high, truth[0].sum()), (total.high - total.low) / truth[0].sum()]
            )
        means = np.nanmean(rows, 0)
        each_image = [f"{means[2 + at]:.1%}, {means[4 + at] / means[6 + at]:.2f}" for at in range(2)]
        totals = f"{means[8]:.1%}, {means[9]:.2f}"
        yield [case.title, f"{count} of {len(names)}", f"{means[0]:.0%}", f"{means[1]:.3f}", *each_image, totals]


def _mosaic(parts: Sequence[np.ndarray]) -> np.ndarray:
    side = math.isqrt(len(parts))
    return np.vstack([np.hstack(parts[row * side : (row + 1) * side]) for row in range(side)])


def _dubai(data: Path, work: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The nine parts of the last tile: their picture, labels, and no instances."""
    pairs = [
        (Image.open(image).convert("RGB"), Image.open(mask)) for image, mask in pairs_in(data / "dubai/Tile 6")
    ]
    labels = [dubai_labels(mask, image.size) for image, mask in pairs]
    return _mosaic([np.asarray(image) for image, _ in pairs]), _mosaic(labels), None


def _nuclei(data: Path, work: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The top left of 25 test images."""
    files = sorted((work / "nuclei/test/images").iterdir())[:25]
    pictures = [np.asarray(Image.open(file))[:256, :256] for file in files]
    numbers = [np.asarray(Image.open(data / "nuclei_instances" / file.name), int)[:256, :256] for file in files]
    instances = _mosaic([(each + 1000 * index) * (each > 0) for index, each in enumerate(numbers)])
    return _mosaic(pictures), np.minimum(instances, 1), instances


def _audit_windows(
    run: WindowedRun, label: int, truth: np.ndarray, instances: np.ndarray | None, count: int
) -> list[str]:
    def judged(run: RunFolder, name: str) -> ClassVerdict:
        box = run.place(name)[1]
        labelled = labelled_objects(truth[box] == label, None if instances is None else instances[box])
        return judge_objects(run, name, label, labelled, labelled < 0)

    def shares_of(mask: np.ndarray) -> np.ndarray:
        return np.bincount(mask[mask != VOID], minlength=len(run.spec.classes)) / max((mask != VOID).sum(), 1)

    whole, true_shares, rows = judged(run.whole, "scene"), shares_of(truth), []
    objects = {name: {label: judged(run, name)} for name in run.table.names}
    verdicts = {name: Verdict("good", shares=shares_of(truth[run.place(name)[1]])) for name in objects}
    for sample in _samples(run.table.names, count):
        shares, _ = audited_shares(run, {name: verdicts[name] for name in sample})
        result, decided = decide_objects(run, {name: objects[name] for name in sample}, RISK, "")
        (total,), (false, accepted) = (
            result.totals.values(),
            _false_and_accepted(decided, dict(scene={*whole.real})),
        )
        row = [accepted / (result.accept + result.review), false / max(accepted, 1)]
        row += [_covers(total.low, total.high, whole.labelled), (total.high - total.low) / whole.labelled]
        row += [(shares.high - shares.low)[label] / true_shares[label]]
        rows.append([*row, *_covers(shares.low, shares.high, true_shares)])
    accepted, false_share, count_covered, count_width, area_width, *covered = np.nanmean(rows, 0)
    intervals = f"{count_covered:.1%}, {count_width:.2f}", f"{covered[label]:.1%}, {area_width:.2f}"
    return [
        f"{count} of {len(objects)}",
        f"{accepted:.0%}",
        f"{false_share:.3f}",
        *intervals,
        f"{min(covered):.1%}",
    ]


def scenes(data: Path, work: Path) -> Rows:
    """Widths are relative to the true value. A share is of the pixels that are not void."""
    yield ["Scene, window", "Audited", "Accepted", "False among them", "Count", "Area", "Least covered class"]
    for name, make, audits in (("dubai", _dubai, [(256, 30), (128, 60)]), ("nuclei", _nuclei, [(120, 40)])):
        task, path, out = TASKS[name], work / name / "scene.tif", work / name / "runs/scene"
        model, (picture, truth, instances) = task.model(data, work), make(data, work)
        if not path.exists():
            grid = Grid(truth.shape, "EPSG:32640", rasterio.Affine(1, 0, 330_000, 0, -1, 2_780_000))
            with geotiff_writer(path, grid, ["red", "green", "blue"], np.uint8, 0) as write:
                write(0, 0, np.maximum(picture, 1).transpose(2, 0, 1))
        apis.predict(*model, path, out, objects=[task.counted], scale=1, outputs=["labels"])
        for side, count in audits:
            with WindowedRun(opened(out), side) as run:
                figures = _audit_windows(run, task.classes.index(task.counted), truth, instances, count)
            yield [f"{task.runs['test']}, {side}", *figures]
