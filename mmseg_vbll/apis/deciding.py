"""Accept a run's images and objects or send them to review, from the labels of a random sample."""

import os
import shlex
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mmseg_vbll.decisions import accept, acceptance_threshold, more_labels_needed
from mmseg_vbll.decisions.acceptance import check_risk
from mmseg_vbll.errors import ConfigError, DataError, format_list
from mmseg_vbll.io.atomic import replace_together
from mmseg_vbll.labels import MaskSpec, has_labels
from mmseg_vbll.runs.area_table import area_table, audited_shares
from mmseg_vbll.runs.audit import Draw, Picks, find_sample, names_in
from mmseg_vbll.runs.folder import AREAS, RunFolder
from mmseg_vbll.runs.object_audit import ObjectResult, decide_objects
from mmseg_vbll.runs.object_tables import write_object_files
from mmseg_vbll.runs.page import read_decisions, refresh_page, write_decisions
from mmseg_vbll.runs.rule import RULE, Rule, describe_bad
from mmseg_vbll.runs.score_table import ScoreTable
from mmseg_vbll.runs.verdicts import AuditLabels, Verdict, is_marks, read_verdicts
from mmseg_vbll.runs.windows import WindowedRun

# With fewer unaudited images than this, every fifth audited one gives the rule its candidate thresholds.
_LEAST_OTHERS = 10
_NOTABLE_VOID = 0.02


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
        min_dice: the least Dice of a good image. None if only marks were given, or if no image was judged.
        judges_images: False for masks with no least Dice, and for windows. No image is then accepted or bad.
        window: the side of the sample's windows. The names above are then theirs.
        objects: what the audit says of the run's objects, if it has any.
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
    judges_images: bool = True
    window: int | None = None
    objects: ObjectResult | None = None

    @property
    def warnings(self) -> tuple[str, ...]:
        """What is left to do before the audit can accept more, and give areas."""
        unlabelled = sorted({*self.missing} - {*self.unconfirmed})
        todo = (
            (unlabelled, "have no label, or one that is mostly void", "Label them whole."),
            (self.unconfirmed, "have untouched drafts", "Correct them. If they are right, add --confirm."),
        )
        units = "windows" if self.window else "images"
        effect = "count as bad" if self.judges_images else "allow no interval"
        return tuple(
            f"{len(names):,} of the {len(self.audited):,} audited {units} {state}, and {effect}: "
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
    if labels.unknown:
        words += ["--unknown", *labels.unknown]
    if labels.classes:
        words += ["--classes", *labels.classes]
    if labels.confirm:
        words += ["--confirm", *(() if labels.confirm is True else labels.confirm)]
    if labels.random_sample:
        words += ["--random-sample"]
    return f"mmseg-vbll decide {shlex.join(map(str, words))}"


def _audited(whole: RunFolder, picks: Picks, paths: Sequence[Path]) -> AbstractContextManager[RunFolder]:
    """The run as the labels see it: as the windows that `pick` drew, if they label those, or else as images."""
    spec, sides = MaskSpec.of_run(whole.spec.as_stored()), dict.fromkeys(paths, 0)
    for draw in picks.draws:
        if draw.window:
            windows = WindowedRun(whole, draw.window)
            drawn = {
                windows.source(name): name for name in draw.names if windows.image_of(name) in whole.table.index
            }
            readable = (path for path in paths if path.is_dir() or path.match("*.json"))
            sides |= {path: draw.window for path in readable if has_labels(path, drawn, spec)}
    if len({*sides.values()}) > 1:
        raise DataError(
            f"{format_list(paths)} do not all label windows of one size. Each size is an audit of its own, and so "
            "are whole images. Give --labels those of one."
        )
    return WindowedRun(whole, side) if (side := sides[paths[0]]) else nullcontext(whole)


def _decide_images(
    run: RunFolder, audit: _Audit, labelled: Mapping[str, Verdict], labels: AuditLabels, risk: float, folder: Path
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Write the table and the rule into `folder`. Returns their fields of DecideResult, and of decisions.js."""
    verdicts, (decisions, more_labels) = {**audit.verdicts, **labelled}, _decisions(run, audit, risk)
    # Sending an image that is known to be bad to review can only lower the risk.
    decisions |= {name: "review" for name in labelled.keys() - audit.verdicts if labelled[name].word == "bad"}
    run.write_scores(_score_table(run, decisions, verdicts), folder)
    if rule := _rule(run, audit, labels.min_dice, risk):
        run.write_summary(RULE, rule.as_json(), folder)
    shared: dict[str, Any] = {
        kind: [n for n in decisions if decisions[n] == kind] for kind in ("accept", "review", "audited")
    }
    shared["promise"] = (
        f"On average over audits, at most {100 * risk:g}% of the accepted images "
        f"{describe_bad(labels.min_dice, run.spec.scored)}, if {_conditions(run, audit, labels)}."
    )
    page = dict(
        dice={name: round(v.dice, 6) for name, v in verdicts.items() if v.dice is not None},
        verdicts={name: verdict.word for name, verdict in verdicts.items()},
        marks={name: verdict.mark for name, verdict in verdicts.items() if verdict.mark},
        command=_command(run.root, labels, risk),
        minDice=labels.min_dice,
    )
    bad = [name for name, verdict in audit.verdicts.items() if verdict.bad]
    return shared | dict(bad=bad, more_labels=more_labels, rule=rule, min_dice=labels.min_dice), shared | page


def _conditions(run: RunFolder, audit: _Audit, labels: AuditLabels) -> str:
    units = "images" if run is run.whole else "windows"
    drawn = "drawn at random from this run and " if labels.random_sample else ""
    return f"the {len(audit.verdicts):,} audited {units} were {drawn}judged correctly"


def _decide_objects(
    run: RunFolder, audit: _Audit, labels: AuditLabels, risk: float, draws: Sequence[Draw], folder: Path
) -> tuple[ObjectResult, dict[str, Any]]:
    """Write the tables of objects into `folder`. Also returns their entry of decisions.js."""
    verdicts = {name: verdict.objects for name, verdict in audit.verdicts.items()}
    result, decided = decide_objects(run, verdicts, risk, _conditions(run, audit, labels))
    if any(draw.objects not in (None, run.whole.stored["objects"]) for draw in draws):
        result.notes.append(
            "The objects' settings have changed since the audit was drawn. If you chose them by looking at its "
            "images or its results, none of the above holds: draw a new audit, in a new run."
        )
    if (void := np.mean([verdict.void_share for verdict in audit.verdicts.values()])) >= _NOTABLE_VOID:
        result.notes.append(
            f"The masks are {void:.0%} void. An object that the model misses there is not counted."
        )
    write_object_files(run.whole, decided, folder)
    return result, dict(promise=result.promise, outcomes=decided.outcomes)


def decide(
    run_dir: str | Path,
    labels: Sequence[str | Path] | str | Path,
    min_dice: float | None = None,
    risk: float = 0.1,
    *,
    void: Sequence[object] = (),
    confirm: bool | Collection[str] = False,
    random_sample: bool = False,
    unknown: Sequence[object] = (),
    classes: Sequence[str] = (),
) -> DecideResult:
    """Write each image's and object's `decision`, the intervals and rule.json, in place of earlier ones.

    It needs no model.

    Args:
        run_dir: the folder that `predict` wrote.
        labels: the audited images' masks or export, or the CSV of their marks. Several are taken together.
        min_dice: an image with a lower Dice is bad. Marks and windows need none. Nor do objects, for which
            the default is that of the last `decide`.
        risk: the share of bad images, and of false objects, that is allowed among the accepted.
        void: the mask values, or the export's classes, that are left out of the Dice and the areas.
        confirm: the images whose untouched drafts have been checked and are right, or True for all.
        random_sample: the labelled images were drawn at random from the whole run, though not by `pick`.
        unknown: the mask values, or the export's classes, that mark objects of none of the model's classes.
        classes: NAME=VALUE for each class, if the masks have other values than those that the model learned from.
    """
    root, paths = Path(run_dir), [Path(path) for path in ([labels] if isinstance(labels, str | Path) else labels)]
    check_risk(risk)
    if min_dice is not None and not 0 < min_dice <= 1:
        raise ConfigError(f"The least Dice is {min_dice:g}. Give a number above 0 and up to 1, such as 0.7.")
    min_dice = None if all(map(is_marks, paths)) else min_dice
    confirm = confirm if isinstance(confirm, bool) else [confirm] if isinstance(confirm, str) else list(confirm)
    given = AuditLabels(paths, min_dice, list(void), confirm, random_sample, list(unknown), list(classes))
    with RunFolder.locked(root) as whole, _audited(whole, picks := Picks.read(root), paths) as run:
        window, spec = run.side if isinstance(run, WindowedRun) else None, run.spec
        if window and (min_dice or random_sample):
            raise ConfigError("Windows judge no whole image. Leave out --min-dice and --random-sample.")
        page, objects = read_decisions(root), None
        if spec.objects and not (window or min_dice or unknown or is_marks(paths[0])):
            # The decisions on images must follow the labels too.
            given = replace(given, min_dice=page.get("minDice"))
        labelled = read_verdicts(given, run, picks)
        audit = _Audit.of(find_sample(run, picks, set(labelled), random_sample), labelled, run)
        judges_images = bool(given.min_dice) or is_marks(paths[0])
        shares, square_metres = audited_shares(run, audit.verdicts)
        draws = picks.drawn_from(run.table)
        fields: dict[str, Any] = dict(accept=[], review=[], audited=list(audit.verdicts), bad=[], promise="")
        fields |= dict(more_labels=None, rule=None, min_dice=None)
        with replace_together(root) as folder:
            if judges_images:
                fields, page = _decide_images(run, audit, labelled, given, risk, folder)
            if spec.objects:
                objects, page["objects"] = _decide_objects(run, audit, given, risk, draws, folder)
            areas = area_table(spec.classes, shares, square_metres, objects.totals if objects else {})
            whole.write_summary(AREAS, areas, folder)
            page |= dict(audit=names_in(picks.drawn_from(whole.table)), sample=list(audit.verdicts))
            write_decisions(folder, **page)
            refresh_page(root, folder)
            whole.save(folder)
    missing = [name for name, verdict in audit.verdicts.items() if verdict.word == "missing"]
    return DecideResult(
        **fields,
        missing=missing,
        unconfirmed=[name for name in missing if audit.verdicts[name].untouched],
        ignored=sorted(labelled.keys() - audit.verdicts.keys()),
        scored=spec.scored,
        next_seed=max((draw.seed for draw in draws), default=-1) + 1,
        shares=dict(zip(spec.classes, map(tuple, np.transpose(shares).tolist()), strict=True)),
        unfamiliar=whole.stored.get("unfamiliar", False),
        judges_images=judges_images,
        window=window,
        objects=objects,
    )
