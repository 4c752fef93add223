"""Accept a run's images or send them to review, from the labels of a random sample."""

import os
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mmseg_vbll.apis.deciding.sample import find_sample
from mmseg_vbll.apis.deciding.verdicts import Verdict, is_marks, read_verdicts
from mmseg_vbll.decisions import Shares, accept, acceptance_threshold, estimate_shares, more_labels_needed
from mmseg_vbll.decisions.acceptance import check_risk
from mmseg_vbll.errors import ConfigError
from mmseg_vbll.io.atomic import replace_together
from mmseg_vbll.labels.problems import format_list
from mmseg_vbll.runs.area_table import area_table
from mmseg_vbll.runs.audit_file import Picks, names_in
from mmseg_vbll.runs.folder import AREAS, RunFolder
from mmseg_vbll.runs.page import refresh_page, write_decisions
from mmseg_vbll.runs.rule import RULE, Rule, describe_bad
from mmseg_vbll.runs.score_table import ScoreTable

# With fewer unaudited images than this, every fifth audited one gives the rule its candidate thresholds.
_LEAST_OTHERS = 10


@dataclass(frozen=True)
class DecideResult:
    """What `decide` found.

    Attributes:
        accept: the names of the images to use unseen.
        review: those to look at.
        audited: those of the random sample.
        bad: those of the sample that count as bad, which all with no verdict do.
        missing: those of the sample with no verdict.
        unconfirmed: those of them whose draft is untouched.
        ignored: labelled images outside the sample, from which nothing was learned.
        scored: the classes that Dice is the mean over.
        promise: what holds of the accepted images, and on what conditions.
        more_labels: if nothing is accepted, how many more audited images would change that; None if none would.
        next_seed: the seed with which `pick` draws those.
        shares: each class's share of the run, by its name: predicted, corrected, and the 95% interval.
        rule: what rule.json holds. None for a run that does not record its model.
        unfamiliar: whether the run as a whole is, so that no rule covers runs like it.
    """

    accept: list[str]
    review: list[str]
    audited: list[str]
    bad: list[str]
    missing: list[str]
    unconfirmed: list[str]
    ignored: list[str]
    scored: tuple[str, ...]
    promise: str
    more_labels: int | None
    next_seed: int
    shares: dict[str, tuple[float, ...]]
    rule: Rule | None
    unfamiliar: bool

    @property
    def warnings(self) -> tuple[str, ...]:
        """What is left to do before the audit can accept more, and give areas."""
        unlabelled = sorted({*self.missing} - {*self.unconfirmed})
        todo = (
            (unlabelled, "have no label", "Label them."),
            (self.unconfirmed, "have untouched drafts", "Correct them. If they are right, add --confirm."),
        )
        return tuple(
            f"{len(names):,} of the {len(self.audited):,} audited images {state}, and count as bad: "
            f"{format_list(names)}. {fix}"
            for names, state, fix in todo
            if names
        )


def _threshold(run: RunFolder, sample: np.ndarray, bad: np.ndarray, risk: float) -> tuple[int, float | None]:
    """The threshold for new images, after the number of images that it was learned from."""
    scores = np.where(run.table.numbers("unfamiliar") == 1, -np.inf, run.expected_dice())
    audit, others = scores[sample], np.delete(scores, sample)
    others = others[~np.isnan(others)]
    if len(others) < _LEAST_OTHERS:
        spare = np.random.default_rng(0).permutation(len(audit))[::5]
        audit, bad, others = np.delete(audit, spare), np.delete(bad, spare), audit[spare]
    return len(audit), acceptance_threshold(audit, bad, others, risk)


def _areas(run: RunFolder, sample: np.ndarray, verdicts: Sequence[Verdict]) -> tuple[Shares, float | None]:
    """The shares, and the run's area on the ground if that is known."""
    has_data = np.flatnonzero(~np.isnan(run.expected_dice()))
    predicted = np.stack([run.table.numbers(f"share_{name}") for name in run.spec.classes], 1)[has_data]
    ground = run.table.numbers("area_m2")[has_data]
    on_ground = not np.isnan(ground).any()
    # The images with no mask may be the very ones that are far off.
    truth = [] if any(verdict.shares is None for verdict in verdicts) else [v.shares for v in verdicts]
    shares = estimate_shares(
        predicted,
        np.searchsorted(has_data, sample[: len(truth)]),
        np.reshape(np.array(truth), (-1, len(run.spec.classes))),
        ground if on_ground else run.table.numbers("pixels")[has_data],
    )
    return shares, float(ground.sum()) if on_ground else None


def _table(run: RunFolder, decisions: np.ndarray, verdicts: Mapping[str, Verdict]) -> ScoreTable:
    names = run.table.columns["name"]
    columns: dict[str, list[Any]] = dict(
        decision=decisions[[run.table.index[name] for name in names]].tolist(),
        verdict=[verdicts[name].word if name in verdicts else None for name in names],
    )
    # A run that was predicted with labels has every image's Dice already.
    if "dice" not in run.table.columns or run.rescored:
        columns["dice"] = [verdicts[name].dice if name in verdicts else None for name in names]
    return ScoreTable(run.table.columns | columns)


def _command(root: Path, paths: Sequence[Path], options: Mapping[str, Any]) -> str:
    """The command that decides again with the marks that the page downloads."""
    words = [
        os.path.abspath(root),
        "--labels",
        *(os.path.abspath(p) for p in paths if not is_marks(p)),
        "audit.csv",
    ]
    for flag, value in options.items():
        values = [] if value is True else value if isinstance(value, list | tuple) else [value]
        words += [flag, *map(str, values)] if value else []
    return f"mmseg-vbll decide {shlex.join(words)}"


def decide(
    run_dir: str | Path,
    labels: Sequence[str | Path] | str | Path,
    min_dice: float | None = None,
    risk: float = 0.1,
    *,
    void: Sequence[object] = (),
    confirm: bool | Collection[str] = False,
    random_sample: bool = False,
) -> DecideResult:
    """Write each image's `decision`, areas.csv and rule.json, in place of any earlier ones. It needs no model.

    Args:
        run_dir: the folder that `predict` wrote.
        labels: the audited images' masks or export, or the CSV of their marks. Several are taken together.
        min_dice: an image with a lower Dice is bad. Marks need none.
        risk: the share of bad images that is allowed among the accepted.
        void: the mask values, or the export's classes, that are left out of the Dice and the areas.
        confirm: the images whose untouched drafts have been checked and are right, or True for all.
        random_sample: the labelled images were drawn at random from the whole run, though not by `pick`.
    """
    root, paths = Path(run_dir), [Path(path) for path in ([labels] if isinstance(labels, str | Path) else labels)]
    check_risk(risk)
    if min_dice is not None and not 0 < min_dice <= 1:
        raise ConfigError(f"The least Dice is {min_dice:g}. Give a number above 0 and up to 1, such as 0.7.")
    min_dice = None if all(map(is_marks, paths)) else min_dice
    confirm = confirm if isinstance(confirm, bool) else [confirm] if isinstance(confirm, str) else list(confirm)
    with RunFolder.locked(root) as run:
        picks = Picks.read(root)
        scores = run.expected_dice()
        verdicts = read_verdicts(paths, run, picks, min_dice, void, confirm, random_sample)
        audited = find_sample(run, picks, verdicts, random_sample)
        verdicts = dict.fromkeys(audited, Verdict("missing")) | verdicts
        sample, bad = np.array([run.table.index[n] for n in audited]), np.array([verdicts[n].bad for n in audited])
        others = np.setdiff1d(np.flatnonzero(~np.isnan(scores)), sample)
        accepted = others[accept(scores[sample], bad, scores[others], risk)]
        decisions = np.full(len(scores), "review", "U7")
        decisions[accepted], decisions[sample] = "accept", "audited"
        ignored = sorted(verdicts.keys() - {*audited})
        # Sending an image that is known to be bad to review can only lower the risk.
        decisions[[run.table.index[name] for name in ignored if verdicts[name].word == "bad"]] = "review"
        names = {
            kind: [run.table.names[index] for index in np.flatnonzero(decisions == kind)]
            for kind in ("accept", "review", "audited")
        }

        scored = tuple(name for index, name in enumerate(run.spec.classes) if index != run.spec.background)
        promise = (
            f"On average over audits, at most {100 * risk:g}% of the accepted images "
            f"{describe_bad(min_dice, scored)}, if the {len(audited):,} audited images were "
            f"{'drawn at random from this run and ' * random_sample}judged correctly."
        )
        rule = None
        if run.spec.model and not run.rescored:
            model = run.spec.model, run.spec.settings["checkpoint"]
            rule = Rule(*model, min_dice, risk, *_threshold(run, sample, bad, risk), run.spec.background, scored)
        shares, square_metres = _areas(run, sample, [verdicts[name] for name in audited])
        draws = picks.drawn_from(run.table)
        options = {"--min-dice": min_dice, "--risk": risk, "--void": list(void), "--confirm": confirm}
        with replace_together(root) as folder:
            run.write_scores(_table(run, decisions, verdicts), folder)
            run.write_summary(AREAS, area_table(run.spec.classes, shares, square_metres), folder)
            if rule:
                run.write_summary(RULE, rule.as_json(), folder)
            write_decisions(
                folder,
                **names,
                promise=promise,
                audit=names_in(draws),
                dice={name: round(v.dice, 6) for name, v in verdicts.items() if v.dice is not None},
                verdicts={name: verdict.word for name, verdict in verdicts.items()},
                marks={name: verdict.mark for name, verdict in verdicts.items() if verdict.mark},
                command=_command(root, paths, options | {"--random-sample": random_sample}),
            )
            refresh_page(root, folder)
            run.save(folder)
    missing = [name for name in audited if verdicts[name].word == "missing"]
    return DecideResult(
        **names,
        bad=[name for name in audited if verdicts[name].bad],
        missing=missing,
        unconfirmed=[name for name in missing if verdicts[name].untouched],
        ignored=ignored,
        scored=scored,
        promise=promise,
        more_labels=0 if len(accepted) else more_labels_needed(scores[sample], bad, scores[others], risk),
        next_seed=max((draw.seed for draw in draws), default=-1) + 1,
        shares=dict(zip(run.spec.classes, map(tuple, np.transpose(shares).tolist()), strict=True)),
        rule=rule,
        unfamiliar=run.stored.get("unfamiliar", False),
    )
