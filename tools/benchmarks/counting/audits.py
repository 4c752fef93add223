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
from mmseg_vbll.runs.object_audit import decide_objects, judge_objects
from mmseg_vbll.runs.object_tables import ObjectDecisions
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


def _write_scene(data: Path, path: Path) -> np.ndarray:
    """Join the nine parts of Dubai's last tile into one GeoTIFF, and return its labels."""
    pairs = [
        (Image.open(image).convert("RGB"), Image.open(mask)) for image, mask in pairs_in(data / "dubai/Tile 6")
    ]
    parts = [np.dstack([image, dubai_labels(mask, image.size)]) for image, mask in pairs]
    values = np.vstack([np.hstack(parts[start : start + 3]) for start in (0, 3, 6)])
    if not path.exists():
        grid = Grid(values.shape[:2], "EPSG:32640", rasterio.Affine(1, 0, 330_000, 0, -1, 2_780_000))
        with geotiff_writer(path, grid, ["red", "green", "blue"], np.uint8, 0) as write:
            write(0, 0, np.maximum(values[..., :3], 1).transpose(2, 0, 1))
    return values[..., 3]


def scene(data: Path, work: Path) -> Rows:
    """Widths are relative to the true value. The share is of the pixels that are not void."""
    yield [
        "Windows",
        "Audited",
        "False among the accepted",
        "Buildings' area: covered, width",
        "Their count",
        "Every class's area",
    ]
    root, task = work / "dubai", TASKS["dubai"]
    model, truth = task.model(data, work), _write_scene(data, root / "scene.tif")
    apis.predict(
        *model, root / "scene.tif", root / "runs/scene", objects=["building"], scale=1, outputs=["labels"]
    )
    whole, true_count = opened(root / "runs/scene"), labelled_objects(truth == 0, None, False).max()
    real = dict(scene={*judge_objects(whole, "scene", truth, None, [0])[0].real})
    true_shares = np.bincount(truth[truth != VOID], minlength=len(task.classes)) / (truth != VOID).sum()
    for side, count in ((256, 30), (128, 60)):
        with WindowedRun(whole, side) as run:
            verdicts, rows = {}, []
            for name in run.table.names:
                mask = truth[run.place(name)[1]]
                areas = np.bincount(mask[mask != VOID], minlength=len(task.classes))
                objects = judge_objects(run, name, mask, None, [0])
                verdicts[name] = Verdict("good", shares=areas / max(areas.sum(), 1), objects=objects)
            for sample in _samples(run.table.names, count):
                shares, _ = audited_shares(run, {name: verdicts[name] for name in sample})
                result, decided = decide_objects(run, {name: verdicts[name].objects for name in sample}, RISK, "")
                total, (false, accepted) = result.totals["building"], _false_and_accepted(decided, real)
                covered = _covers(shares.low, shares.high, true_shares)
                of_count = [_covers(total.low, total.high, true_count), (total.high - total.low) / true_count]
                rows.append(
                    [false / max(accepted, 1), (shares.high - shares.low)[0] / true_shares[0], *of_count, *covered]
                )
        false_share, width, count_covered, count_width, *coverage = np.nanmean(rows, 0)
        figures = (
            f"{coverage[0]:.1%}, {width:.2f}",
            f"{count_covered:.1%}, {count_width:.2f}",
            f"at least {min(coverage):.1%}",
        )
        yield [f"{side} pixels", f"{count} of {len(verdicts)}", f"{false_share:.3f}", *figures]
