"""Tables from many random audits of runs in which every image has a mask."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import stats

from mmseg_vbll import decisions
from mmseg_vbll.runs.folder import RunFolder

Runs = Mapping[str, RunFolder]
Rows = Iterator[list[str]]
_AUDITS, _AREA_AUDITS, _RISK = 2000, 500, 0.1


def _audits(total: int, count: int) -> Iterator[np.ndarray]:
    return (decisions.draw_audit(total, count, seed) for seed in range(_AUDITS))


def correlations(runs: Runs) -> Rows:
    yield ["Run", "Images", "Mean Dice", "`expected_dice`", "Mean confidence", "Mean entropy", "Mean error"]
    for name, run in runs.items():
        dice, expected = run.table.numbers("dice"), run.expected_dice()
        scores = expected, run.table.numbers("mean_confidence"), -run.table.numbers("mean_total")
        values = dice.mean(), *(stats.spearmanr(score, dice)[0] for score in scores), abs(expected - dice).mean()
        yield [name, str(len(dice)), *(f"{value:.2f}" for value in values)]


def acceptance(runs: Runs, audited: int = 50) -> Rows:
    yield ["Run", "Least Dice", "Bad in all", "Accepted", "Bad among them", "Best threshold", "Oracle"]
    for name, run in runs.items():
        scores = run.expected_dice()
        for least in (0.5, 0.7):
            bad, accepted, risks = run.table.numbers("dice") < least, [], []
            for audit in _audits(len(bad), audited):
                chosen = decisions.accept(scores[audit], bad[audit], np.delete(scores, audit), _RISK)
                accepted.append(chosen.mean())
                risks.append(np.delete(bad, audit)[chosen].sum() / max(chosen.sum(), 1))
            counts = np.arange(1, len(bad) + 1)
            best = counts[bad[np.argsort(-scores)].cumsum() <= _RISK * counts].max(initial=0) / len(bad)
            oracle = min((1 - bad.mean()) / (1 - _RISK), 1)
            risk = f"{np.mean(risks):.1%} ± {100 * stats.sem(risks):.1f}"
            yield [
                name,
                str(least),
                f"{bad.mean():.0%}",
                f"{np.mean(accepted):.0%}",
                risk,
                f"{best:.0%}",
                f"{oracle:.0%}",
            ]


def rules(runs: Runs, least: float = 0.5) -> Rows:
    """The run stands for the source of new images, so the audit is drawn from it with replacement."""
    yield ["Run", "Audited", "Audits that give a threshold", "Accepted", "Audits whose threshold exceeds the risk"]
    for name, run in runs.items():
        scores = np.where(run.table.numbers("unfamiliar") == 1, -np.inf, run.expected_dice())
        bad, rng = run.table.numbers("dice") < least, np.random.default_rng(0)
        for audited in (50, 150):
            found = []
            for audit in rng.integers(len(bad), size=(_AUDITS, audited)):
                threshold = decisions.acceptance_threshold(scores[audit], bad[audit], scores, _RISK)
                chosen = scores >= (np.inf if threshold is None else threshold)
                found.append([threshold is not None, chosen.mean(), bad[chosen].sum() > _RISK * chosen.sum()])
            yield [name, str(audited), *(f"{share:.0%}" for share in np.mean(found, 0))]


def _true_shares(run: RunFolder) -> np.ndarray:
    masks = (Image.open(Path(run.stored["settings"]["labels"]) / f"{name}.png") for name in run.table.names)
    counts = np.array([mask.histogram()[: len(run.spec.classes)] for mask in masks])
    return counts / counts.sum(1, keepdims=True)


def skipping(runs: Runs, audited: int = 50) -> Rows:
    """Each audit is decided twice: with the skipped images counted as bad, as `decide` does, and left out."""
    yield ["Run", "Least Dice", "Accepted", "Bad among them", "The same, if skipped images were left out"]
    for (name, run), least in itertools.product(runs.items(), (0.5, 0.7)):
        scores, dice, found = run.expected_dice(), run.table.numbers("dice"), []
        for audit in _audits(len(dice), audited):
            others, kept = np.delete(np.arange(len(dice)), audit), audit[np.argsort(dice[audit])[audited // 3 :]]
            counted = decisions.accept(
                scores[audit], (dice[audit] < least) | ~np.isin(audit, kept), scores[others], _RISK
            )
            left_out = decisions.accept(scores[kept], dice[kept] < least, scores[others], _RISK)
            risks = ((dice[others[chosen]] < least).sum() / max(chosen.sum(), 1) for chosen in (counted, left_out))
            found.append([counted.mean(), *risks])
        yield [name, str(least), *(f"{share:.1%}" for share in np.mean(found, 0))]


def _planted() -> tuple[np.ndarray, np.ndarray]:
    """1,000 images with small errors, and 40 of them off by 10 to 40 points."""
    rng = np.random.default_rng(0)
    predicted = rng.beta(2, 20, (1000, 1))
    truth = (predicted + rng.normal(0, 0.002, predicted.shape)).clip(0)
    truth[:40] += rng.uniform(0.1, 0.4, (40, 1))
    return predicted, truth


def areas(runs: Runs, audited: int = 30) -> Rows:
    header = ["Run", "Class", "True share", "Predicted", "Audits with an interval", "Those that cover"]
    yield [*header, "Width in points", "Student's covers", "Its width"]
    sets = {
        name: (
            run.spec.classes,
            np.stack([run.table.numbers(f"share_{c}") for c in run.spec.classes], 1),
            _true_shares(run),
        )
        for name, run in runs.items()
    }
    for name, (classes, predicted, truth) in (sets | dict(Planted=(["object"], *_planted()))).items():
        total, target, found = len(truth), truth.mean(0), []
        for audit in itertools.islice(_audits(total, audited), _AREA_AUDITS):
            _, share, low, high = decisions.estimate_shares(predicted, audit, truth[audit])
            error = stats.sem((truth - predicted)[audit]) * np.sqrt(1 - audited / total)
            margin = stats.t.ppf(0.975, audited - 1) * error
            results = [(low <= target) & (target <= high), high - low, abs(share - target) <= margin, 2 * margin]
            found.append(np.where(np.isnan(low), np.nan, results))
        given, (covered, width, student, own_width) = np.isfinite(found)[:, 0].mean(0), np.nanmean(found, 0)
        for k in range(len(classes) == 2, len(classes)):
            shares = (f"{share:.1%}" for share in (target[k], predicted[:, k].mean(), given[k], covered[k]))
            yield [
                name,
                classes[k],
                *shares,
                f"{100 * width[k]:.1f}",
                f"{student[k]:.1%}",
                f"{100 * own_width[k]:.1f}",
            ]
