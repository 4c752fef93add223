"""Accept a run's images or send them to review, from the labels of a random sample."""

import math
import os
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mmseg_vbll.decisions import Shares, accept, acceptance_threshold, estimate_shares, more_labels_needed
from mmseg_vbll.decisions.acceptance import check_risk
from mmseg_vbll.errors import ConfigError, format_list
from mmseg_vbll.io.atomic import replace_together
from mmseg_vbll.io.tables import as_cell, as_text, format_table
from mmseg_vbll.runs.audit import Picks, find_sample, names_in
from mmseg_vbll.runs.folder import AREAS, RunFolder
from mmseg_vbll.runs.page import refresh_page, write_decisions
from mmseg_vbll.runs.rule import RULE, Rule, describe_bad
from mmseg_vbll.runs.score_table import ScoreTable
from mmseg_vbll.runs.verdicts import AuditLabels, Verdict, is_marks, read_verdicts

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
        min_dice: the least Dice of a good image. None if only marks were given.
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
    min_dice: float | None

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


@dataclass(frozen=True)
class _Audit:
    """The random sample: each image's `verdicts`, `places` in the run's sorted names, and whether it is `bad`."""

    verdicts: dict[str, Verdict]
    places: np.ndarray
    bad: np.ndarray

    @classmethod
    def of(cls, names: Sequence[str], labelled: Mapping[str, Verdict], run: RunFolder) -> "_Audit":
        verdicts = {name: labelled.get(name, Verdict("missing")) for name in names}
        places = np.array([run.table.index[name] for name in names])
        return cls(verdicts, places, np.array([verdict.bad for verdict in verdicts.values()]))


def _decisions(run: RunFolder, audit: _Audit, risk: float) -> tuple[dict[str, str], int | None]:
    """Each image's decision by its name, and `DecideResult.more_labels`."""
    scores = run.expected_dice()
    others = np.setdiff1d(np.flatnonzero(~np.isnan(scores)), audit.places)
    accepted = others[accept(scores[audit.places], audit.bad, scores[others], risk)]
    decisions = np.full(len(scores), "review", "U7")
    decisions[accepted], decisions[audit.places] = "accept", "audited"
    more = 0 if len(accepted) else more_labels_needed(scores[audit.places], audit.bad, scores[others], risk)
    return dict(zip(run.table.names, decisions.tolist(), strict=True)), more


def _rule(run: RunFolder, audit: _Audit, min_dice: float | None, risk: float) -> Rule | None:
    """The threshold for new images. None unless the run records its model, and that would give the same scores."""
    spec = run.spec
    if spec.model is None or run.rescored:
        return None
    scores = np.where(run.table.numbers("unfamiliar") == 1, -np.inf, run.expected_dice())
    audited, bad, others = scores[audit.places], audit.bad, np.delete(scores, audit.places)
    others = others[~np.isnan(others)]
    if len(others) < _LEAST_OTHERS:
        spare = np.random.default_rng(0).permutation(len(audited))[::5]
        audited, bad, others = np.delete(audited, spare), np.delete(bad, spare), audited[spare]
    threshold, checkpoint = acceptance_threshold(audited, bad, others, risk), spec.settings["checkpoint"]
    return Rule(spec.model, checkpoint, min_dice, risk, len(audited), threshold, spec.background, spec.scored)


def _areas(run: RunFolder, audit: _Audit) -> tuple[Shares, float | None]:
    """Each class's share of the run, and the run's area on the ground in square metres, if that is known."""
    table, classes = run.table, run.spec.classes
    with_data = np.flatnonzero(~np.isnan(run.expected_dice()))
    predicted = np.stack([table.numbers(f"share_{name}") for name in classes], 1)[with_data]
    ground = table.numbers("area_m2")[with_data]
    on_ground = not np.isnan(ground).any()
    truth = [verdict.shares for verdict in audit.verdicts.values()]
    # The images with no mask may be the very ones that are far off.
    if any(shares is None for shares in truth):
        truth = []
    shares = estimate_shares(
        predicted,
        np.searchsorted(with_data, audit.places[: len(truth)]),
        np.array(truth).reshape(-1, len(classes)),
        ground if on_ground else table.numbers("pixels")[with_data],
    )
    return shares, float(ground.sum()) if on_ground else None


def _area_table(classes: Sequence[str], shares: Shares, square_metres: float | None) -> str:
    header, columns = ["class", "predicted_share", "share", "low", "high"], list(shares)
    if square_metres is not None:
        header += ["predicted_m2", "area_m2", "low_m2", "high_m2"]
        columns += [values * square_metres for values in shares]
    cells = ([as_cell(None if math.isnan(value) else value) for value in row] for row in np.transpose(columns))
    return format_table(header, ([as_text(name), *row] for name, row in zip(classes, cells, strict=True)))


def _score_table(run: RunFolder, decisions: Mapping[str, str], verdicts: Mapping[str, Verdict]) -> ScoreTable:
    names = run.table.columns["name"]
    columns: dict[str, list[Any]] = dict(
        decision=[decisions[name] for name in names],
        verdict=[verdicts[name].word if name in verdicts else None for name in names],
    )
    # A run that was predicted with labels has every image's Dice already.
    if "dice" not in run.table.columns or run.rescored:
        columns["dice"] = [verdicts[name].dice if name in verdicts else None for name in names]
    return ScoreTable(run.table.columns | columns)


def _command(root: Path, labels: AuditLabels, risk: float) -> str:
    """The command that decides again with the marks that the page downloads."""
    masks = [os.path.abspath(path) for path in labels.paths if not is_marks(path)]
    words: list[object] = [os.path.abspath(root), "--labels", *masks, "audit.csv"]
    if labels.min_dice:
        words += ["--min-dice", labels.min_dice]
    words += ["--risk", risk]
    if labels.void:
        words += ["--void", *labels.void]
    if labels.confirm:
        words += ["--confirm", *(() if labels.confirm is True else labels.confirm)]
    if labels.random_sample:
        words += ["--random-sample"]
    return f"mmseg-vbll decide {shlex.join(map(str, words))}"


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
    given = AuditLabels(paths, min_dice, list(void), confirm, random_sample)
    with RunFolder.locked(root) as run:
        picks, spec = Picks.read(root), run.spec
        labelled = read_verdicts(given, run, picks)
        audit = _Audit.of(find_sample(run, picks, set(labelled), random_sample), labelled, run)
        verdicts, ignored = audit.verdicts | labelled, sorted(labelled.keys() - audit.verdicts.keys())
        decisions, more_labels = _decisions(run, audit, risk)
        # Sending an image that is known to be bad to review can only lower the risk.
        decisions |= {name: "review" for name in ignored if verdicts[name].word == "bad"}
        names = {kind: [n for n in decisions if decisions[n] == kind] for kind in ("accept", "review", "audited")}
        promise = (
            f"On average over audits, at most {100 * risk:g}% of the accepted images "
            f"{describe_bad(min_dice, spec.scored)}, if the {len(audit.verdicts):,} audited images were "
            f"{'drawn at random from this run and ' * random_sample}judged correctly."
        )
        rule, draws = _rule(run, audit, min_dice, risk), picks.drawn_from(run.table)
        shares, square_metres = _areas(run, audit)

        with replace_together(root) as folder:
            run.write_scores(_score_table(run, decisions, verdicts), folder)
            run.write_summary(AREAS, _area_table(spec.classes, shares, square_metres), folder)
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
                command=_command(root, given, risk),
            )
            refresh_page(root, folder)
            run.save(folder)
    missing = [name for name, verdict in audit.verdicts.items() if verdict.word == "missing"]
    return DecideResult(
        **names,
        bad=[name for name, verdict in audit.verdicts.items() if verdict.bad],
        missing=missing,
        unconfirmed=[name for name in missing if verdicts[name].untouched],
        ignored=ignored,
        scored=spec.scored,
        promise=promise,
        more_labels=more_labels,
        next_seed=max((draw.seed for draw in draws), default=-1) + 1,
        shares=dict(zip(spec.classes, map(tuple, np.transpose(shares).tolist()), strict=True)),
        rule=rule,
        unfamiliar=run.stored.get("unfamiliar", False),
        min_dice=min_dice,
    )
