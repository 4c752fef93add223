"""Accept a run's images or send them to review, from the labels of a random sample."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmseg_vbll.apis.deciding.sample import Sample, find_sample
from mmseg_vbll.apis.deciding.verdicts import Verdict, is_marks, read_verdicts
from mmseg_vbll.decisions import Shares, accept, acceptance_threshold, estimate_shares, more_labels_needed
from mmseg_vbll.decisions.acceptance import check_risk
from mmseg_vbll.errors import ConfigError
from mmseg_vbll.files.locks import lock_folder
from mmseg_vbll.files.tables import as_cell
from mmseg_vbll.outputs.area_table import area_table
from mmseg_vbll.outputs.finished_run import FinishedRun, check_is_run
from mmseg_vbll.outputs.rule import RULE, Rule, describe_bad
from mmseg_vbll.outputs.summaries import AREAS

# With fewer unaudited images than this, every fifth audited one gives the rule its candidate thresholds.
_LEAST_OTHERS = 10


@dataclass(frozen=True)
class DecideResult:
    """What `decide` found.

    Attributes:
        accept: the names of the images to use unseen.
        review: those to look at.
        audited: those of the random sample.
        bad: those of the sample that are bad.
        ignored: labelled images outside the recorded sample, from which nothing was learned.
        promise: what holds of the accepted images, and on what conditions.
        more_labels: if nothing is accepted, how many more audited images would change that; None if none would.
        next_seed: the seed with which `pick` draws those.
        shares: each class's share of the run, by its name: predicted, corrected, and the 95% interval.
        rule: what rule.json holds. None for a run that does not record its model.
        warnings: why the promise may not hold.
    """

    accept: list[str]
    review: list[str]
    audited: list[str]
    bad: list[str]
    ignored: list[str]
    promise: str
    more_labels: int | None
    next_seed: int
    shares: dict[str, tuple[float, ...]]
    rule: Rule | None
    warnings: tuple[str, ...]


def _promise(audited: int, min_dice: float | None, risk: float) -> str:
    return (
        f"On average over audits, at most {100 * risk:g}% of the accepted images {describe_bad(min_dice)}, "
        f"if the {audited:,} audited images were drawn at random from this run and judged correctly."
    )


def _rule(
    run: FinishedRun, scores: np.ndarray, sample: Sample, bad: np.ndarray, min_dice: float | None, risk: float
) -> Rule | None:
    if "model" not in run.about:
        return None
    scores = np.where(run.numbers("unfamiliar") == 1, -np.inf, scores) if run.has("unfamiliar") else scores
    audit, others = scores[sample.indices], np.delete(scores, sample.indices)
    others = others[~np.isnan(others)]
    if len(others) < _LEAST_OTHERS:
        spare = np.random.default_rng(0).permutation(len(audit))[::5]
        audit, bad, others = np.delete(audit, spare), np.delete(bad, spare), audit[spare]
    threshold, checkpoint = acceptance_threshold(audit, bad, others, risk), run.about["settings"]["checkpoint"]
    return Rule(run.about["model"], checkpoint, min_dice, risk, len(audit), threshold, tuple(sample.warnings))


def _write_areas(run: FinishedRun, scored: np.ndarray, sample: Sample, verdicts: Mapping[str, Verdict]) -> Shares:
    predicted = np.stack([run.numbers(f"share_{name}".strip()) for name in run.classes], 1)[scored]
    ground = run.numbers("area_m2")[scored] if run.has("area_m2") else np.array([np.nan])
    on_ground = not np.isnan(ground).any()
    truth = {index: own for index in sample.indices if (own := verdicts[run.names[index]].shares) is not None}
    shares = estimate_shares(
        predicted,
        np.searchsorted(scored, list(truth)),
        np.reshape(list(truth.values()), (-1, len(run.classes))),
        ground if on_ground else run.numbers("pixels")[scored],
    )
    run.files.summaries.write(AREAS, area_table(run.classes, shares, float(ground.sum()) if on_ground else None))
    return shares


def _write_table(run: FinishedRun, decisions: np.ndarray, dice: Mapping[str, float]) -> None:
    columns = dict(decision=decisions.tolist())
    # A run that was predicted with labels has every image's Dice already.
    if not run.about["settings"].get("labels") and run.about["settings"].get("command") == "predict":
        columns |= dict(dice=[as_cell(dice.get(name)) for name in run.names]) if dice or run.has("dice") else {}
    run.write_columns(columns, after="expected_dice")


def decide(
    run_dir: str | Path,
    labels: Sequence[str | Path] | str | Path,
    min_dice: float | None = None,
    risk: float = 0.1,
    *,
    void: Sequence[object] = (),
) -> DecideResult:
    """Write each image's `decision`, areas.csv and rule.json, in place of any earlier ones. It needs no model.

    Args:
        run_dir: the folder that `predict` wrote.
        labels: the audited images' masks or export, or the CSV of their marks. Several are taken together.
        min_dice: an image with a lower Dice is bad. Marks need none.
        risk: the share of bad images that is allowed among the accepted.
        void: the mask values, or the export's classes, that are left out of the Dice and the areas.
    """
    root, paths = Path(run_dir), [Path(path) for path in ([labels] if isinstance(labels, str | Path) else labels)]
    check_risk(risk)
    if min_dice is not None and not 0 < min_dice <= 1:
        raise ConfigError(f"The least Dice is {min_dice:g}. Give a number above 0 and up to 1, such as 0.7.")
    min_dice = None if any(map(is_marks, paths)) else min_dice
    check_is_run(root)
    with lock_folder(root):
        run = FinishedRun(root)
        scores, verdicts = run.expected_dice(), read_verdicts(paths, run, min_dice, void)
        sample, scored = find_sample(run, scores, verdicts), np.flatnonzero(~np.isnan(scores))
        is_bad = np.array([name in verdicts and verdicts[name].bad for name in run.names])
        bad, others = is_bad[sample.indices], np.setdiff1d(scored, sample.indices)
        accepted = others[accept(scores[sample.indices], bad, scores[others], risk)]
        more = 0 if len(accepted) else more_labels_needed(scores[sample.indices], bad, scores[others], risk)
        decisions = np.full(len(scores), "review", "U7")
        # Sending an image that is known to be bad to review can only lower the risk.
        decisions[accepted[~is_bad[accepted]]], decisions[sample.indices] = "accept", "audited"
        names = {
            kind: [run.names[index] for index in np.flatnonzero(decisions == kind)]
            for kind in ("accept", "review", "audited")
        }
        dice = {name: round(verdict.dice, 6) for name, verdict in verdicts.items() if verdict.dice is not None}
        promise, summaries = _promise(len(bad), min_dice, risk), run.files.summaries
        rule = _rule(run, scores, sample, bad, min_dice, risk)
        try:
            shares = _write_areas(run, scored, sample, verdicts)
            _write_table(run, decisions, dice)
            if rule:
                summaries.write(RULE, rule.as_json())
            shown = dict(promise=promise, warnings=sample.warnings, dice=dice, audit=sample.drawn)
            summaries.write_decisions(**names, **shown)
        finally:
            run.files.save()
            run.files.edits.report()
    return DecideResult(
        **names,
        bad=[name for name in names["audited"] if verdicts[name].bad],
        ignored=sorted(verdicts.keys() - {*names["audited"]}),
        promise=promise,
        more_labels=more,
        next_seed=sample.next_seed,
        shares=dict(zip(run.classes, map(tuple, np.transpose(shares).tolist()), strict=True)),
        rule=rule,
        warnings=tuple(sample.warnings),
    )
