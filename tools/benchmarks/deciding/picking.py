"""Whether a model learns more from the images that `pick --for training` chooses than from random ones."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from scipy import stats

from deciding.tasks import Task, fit_folder, scored_run
from mmseg_vbll import apis

_SEEDS, _START, _PICKED, _VAL, _POOL, _TEST = 5, 10, 21, 5, 80, 40


def _copy(source: Path, names: Sequence[str], target: Path) -> Path:
    for kind in ("images", "masks"):
        (target / kind).mkdir(parents=True, exist_ok=True)
        for name in names:
            shutil.copy(source / kind / f"{name}.png", target / kind)
    return target


def _names(folder: Path, count: int | None = None) -> list[str]:
    """All, or `count` evenly spaced ones."""
    names = sorted(path.stem for path in (folder / "images").iterdir())
    return names[:: max(len(names) // count, 1)][:count] if count else names


def _dice_of_seed(task: Task, work: Path, seed: int) -> list[float]:
    pool, val, test = (task.folder(work, split) for split in ("train", "val", "test"))
    root, order = work / task.name / "picking", list(np.random.default_rng(seed).permutation(_names(pool, _POOL)))
    test = _copy(test, _names(test, _TEST), root / "test")

    def model_of(arm: str, names: Sequence[str]) -> tuple[Path, Path]:
        _copy(pool, names, root / f"{seed}/{arm}/data/train")
        _copy(val, _names(val, _VAL), root / f"{seed}/{arm}/data/val")
        return fit_folder(root / f"{seed}/{arm}/data", task.classes, root / f"{seed}/{arm}")

    unlabelled = _copy(pool, order[_START:], root / f"{seed}/pool") / "images"
    run = scored_run(model_of("start", order[:_START]), unlabelled, None, root / f"{seed}/pool_run")
    shutil.rmtree(drafts := root / f"{seed}/drafts", ignore_errors=True)
    picked = apis.pick(run.root, _PICKED - _START, "training", drafts, seed=seed).names
    arms = dict(picked=order[:_START] + picked, random=order[:_PICKED])
    return [
        scored_run(model_of(arm, names), test / "images", test / "masks", root / f"{seed}/{arm}/run")
        .table.numbers("dice")
        .mean()
        for arm, names in arms.items()
    ]


def gains(tasks: Sequence[Task], data: Path, work: Path) -> Iterator[list[str]]:
    yield [
        "Mean Dice",
        f"Picked, {_PICKED}",
        f"Random, {_PICKED}",
        f"Picked less random, {_PICKED}",
    ]
    for task in tasks:
        task.prepare(data, work)
        dice = np.array([_dice_of_seed(task, work, seed) for seed in range(_SEEDS)]).T
        yield [
            task.runs["test"],
            *(f"{row.mean():.3f} ± {stats.sem(row):.3f}" for row in (*dice, dice[0] - dice[1])),
        ]
