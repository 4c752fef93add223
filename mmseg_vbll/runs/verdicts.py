"""What `decide --labels` says of each image: a reviewer's mark, or its Dice, class shares and objects."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from mmseg_vbll.decisions import dice
from mmseg_vbll.errors import ConfigError, DataError, format_list, refuse
from mmseg_vbll.io.annotations.class_names import is_background, name_key, parse_entry
from mmseg_vbll.io.listing import OBJECTS_COCO, Pair
from mmseg_vbll.io.tables import Table
from mmseg_vbll.labels import LabelSet, MaskEncoding, MaskSpec, annotations_at, find_labels
from mmseg_vbll.labels.checks import is_retraced, is_sparse
from mmseg_vbll.log import progress_bar
from mmseg_vbll.objects.matching import labelled_objects
from mmseg_vbll.objects.settings import UNKNOWN
from mmseg_vbll.runs.audit import Picks, draft_checksum
from mmseg_vbll.runs.drafting import drafted
from mmseg_vbll.runs.folder import RunFolder
from mmseg_vbll.runs.object_verdicts import ClassVerdict, judge_objects

_MARKS = ("good", "bad")
# What to do with a file that is often given to --labels, by its suffix.
_UNREAD = {".zip": "Unzip it into a new folder, and give that."}
_UNREAD |= dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "Save it as CSV UTF-8, and give that.")


@dataclass(frozen=True)
class Verdict:
    """What is known of one image.

    Attributes:
        word: 'good', 'bad' or 'missing'.
        dice: against its mask.
        shares: each class's share of that mask.
        untouched: whether its labels are just the draft.
        mark: what a reviewer marked it.
        objects: what the mask says of the run's objects, by their label.
        void_share: the share of its pixels that the mask leaves void.
    """

    word: str
    dice: float | None = None
    shares: np.ndarray | None = field(default=None, compare=False)
    untouched: bool = False
    mark: str | None = None
    objects: Mapping[int, ClassVerdict] = field(default_factory=dict)
    void_share: float = 0

    @property
    def bad(self) -> bool:
        return self.word != "good"

    @property
    def is_open(self) -> bool:
        """Whether another label of the same image takes its place."""
        return self.untouched or self.word == "missing"


def is_marks(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in (".csv", ".tsv", ".txt")


@dataclass(frozen=True)
class AuditLabels:
    """The labels that `decide` was given, and how to read them. The fields are as its arguments."""

    paths: Sequence[Path]
    min_dice: float | None
    void: Sequence[object]
    confirm: bool | Sequence[str]
    random_sample: bool
    unknown: Sequence[object] = ()
    classes: Sequence[str] = ()


def _from_marks(path: Path, run: RunFolder, random_sample: bool) -> list[tuple[str, Verdict]]:
    table = Table.read(path)
    cells, marks = table.column("name"), table.column("mark")
    if cells is None or marks is None:
        raise DataError(f"{path} needs the columns name and mark. Put those words in its first line.")
    # Two models' audits of the same images hold the same names, and both are downloaded as audit.csv.
    models = {cell.strip() for cell in table.column("model") or ()} - {""}
    if run.spec.model and models - {f"m{run.spec.model[:12]}"}:
        raise DataError(
            f"{path} judges the predictions of another model, or of other settings, than {run.root} holds. "
            "Give the file from this run's page, which a browser may have saved as audit (1).csv."
        )
    marked = [(cell, mark.strip().lower()) for cell, mark in zip(cells, marks, strict=True) if mark.strip()]
    if unclear := {mark: None for _, mark in marked if mark not in _MARKS}:
        raise DataError(
            f"{path} has the marks {format_list(unclear)}. Write good or bad, or leave the cell empty."
        )
    if strangers := [cell for cell, _ in marked if run.table.name_for(cell) is None]:
        raise DataError(
            f"{path} names images that {run.root} lacks: {format_list(strangers)}. "
            "Use the names in its scores.csv."
        )
    if not marked:
        raise DataError(f"{path} has no marks. Write good or bad beside the images that you have looked at.")
    # A user's own sample is every row, marked or not, unless the table lists the whole run as scores.csv does.
    listed = run.table.index.keys() & map(run.table.name_for, cells)
    is_sample = random_sample and len(listed) < len(run.table.names)
    rows = [(name, Verdict("missing")) for name in listed if is_sample]
    return rows + [(str(run.table.name_for(cell)), Verdict(mark, mark=mark)) for cell, mark in marked]


def _is_untouched(
    run: RunFolder, name: str, labels: np.ndarray, truth: np.ndarray, given: LabelSet, picks: Picks
) -> bool:
    """Whether a mask, `truth`, is just the draft or the predicted `labels`. It is K where it has no class."""
    count, checksums = len(run.spec.classes), picks.drafts.get(name)
    known = truth < count
    # An empty mask may equal an empty prediction by right, so it is a draft only if one was written.
    if checksums is None:
        own = labels[known], drafted(run, name)[0][known]
        return any(np.array_equal(each, truth[known]) and np.ptp(each) > 0 for each in own)
    if np.array_equal(labels[known], truth[known]) or draft_checksum(truth, count) in checksums:
        return True
    if not given.from_tool:
        return False
    # The run's objects may have changed since the draft was written.
    listed = given.drafts.drafted_labels(name) if given.drafts else None
    drafts = [labels, drafted(run, name)[0], *([] if listed is None or listed.shape != labels.shape else [listed])]
    return any(is_retraced(draft, truth, known, run.spec.background) for draft in drafts)


def _judge_objects(
    run: RunFolder, pair: Pair, given: LabelSet, mask: np.ndarray, labels: Sequence[int]
) -> dict[int, ClassVerdict]:
    """In `mask`, unknown objects are K and void is K + 1."""
    assert run.spec.objects is not None
    instances, void, verdicts = given.instances(pair, mask.shape), mask > len(run.spec.classes), {}
    for label in labels:
        # A draft that had no objects of this class had them joined.
        are_joined = given.drafts is not None and run.spec.object_names[label] not in given.drafts.objects
        split = run.spec.objects.cleaning(label).split and (instances is None or are_joined)
        labelled = labelled_objects(mask == label, instances, split)
        verdicts[label] = judge_objects(run, pair.name, label, labelled, void, split and labelled.max() > 1)
    return verdicts


def _judge(
    run: RunFolder, pair: Pair, given: LabelSet, picks: Picks, min_dice: float, with_unknown: bool
) -> Verdict:
    """Compare an image's prediction with its mask. `with_unknown` says that the labels mark unknown objects."""
    labels, count, void = run.labels(pair.name), len(run.spec.classes), given.spec.encoding.ignore_index
    mask = given.read(pair, labels.shape, labels < count)
    # Unknown objects get the label K, and void K + 1.
    mask = np.where(mask == void, count + 1, np.minimum(mask.astype(int), count))
    if given.spec.anomalies:
        mask[mask == 1] = count
    verdict = Verdict("good", void_share=float((mask[labels < count] > count).mean()))
    if not given.spec.anomalies:
        truth = np.minimum(mask, count)
        # No data is not the labeller's doing, so it counts as labelled here.
        if (truth == count).all() or is_sparse(np.where(labels < count, mask, 0), count + 1):
            return Verdict("missing")
        measured = dice(labels, truth, count, run.spec.background)
        # An unknown object takes up room, and void does not.
        areas = np.bincount(mask.ravel(), minlength=count + 1)[: count + 1]
        verdict = replace(
            verdict,
            word="bad" if measured < min_dice else "good",
            dice=measured,
            shares=areas[:count] / areas.sum(),
            untouched=_is_untouched(run, pair.name, labels, truth, given, picks),
        )
    judged = [k for k in run.spec.object_names if (with_unknown if k == count else not given.spec.anomalies)]
    return replace(verdict, objects=_judge_objects(run, pair, given, mask, judged)) if judged else verdict


def _check_background(run: RunFolder, verdicts: Collection[Verdict]) -> None:
    """Where the model does not state its background, the masks must bear out the guess."""
    shares = [verdict.shares for verdict in verdicts if verdict.shares is not None]
    if run.spec.background is None or run.spec.background_is_stated or not shares:
        return
    name, share = run.spec.classes[run.spec.background], np.mean(shares, 0)[run.spec.background]
    if share < 1 / 3 and not is_background(name):
        raise ConfigError(
            f"{run.spec.settings.get('config')} does not say which class is the background, and {name!r} "
            f"covers only {share:.0%} of the masks. Add background=INDEX, or background=None to score every "
            "class, to its datasets' metainfo. Then run `mmseg-vbll predict` again, with --overwrite."
        )


def _mask_spec(run: RunFolder, entries: Sequence[str]) -> MaskSpec:
    """The model's own, or one with the values that --classes gives."""
    spec = MaskSpec.of_run(run.spec.as_stored())
    if not entries:
        return spec
    given = {name_key(name): value for name, value in map(parse_entry, entries)}
    if None in given.values() or given.keys() != {*map(name_key, spec.classes)}:
        raise ConfigError(f"Give --classes a NAME=VALUE for each of {', '.join(spec.classes)}.")
    encoding = MaskEncoding.of(
        [given[name_key(name)] for name in spec.classes], (), (), spec.encoding.ignore_index
    )
    return replace(spec, encoding=replace(encoding, palette=spec.encoding.palette), doubts=(), assumed=False)


def _from_masks(path: Path, run: RunFolder, picks: Picks, labels: AuditLabels) -> list[tuple[str, Verdict]]:
    if any(path.resolve().is_relative_to((run.root / own).resolve()) for own in ("labels", OBJECTS_COCO)):
        raise DataError(f"{path} holds the predictions themselves. Give --labels the true labels of a sample.")
    spec, unknown = _mask_spec(run, labels.classes), labels.unknown
    has_unknown = len(spec.classes) in run.spec.object_names
    if not unknown and UNKNOWN not in map(name_key, spec.classes) and (annotations := annotations_at(path)):
        unknown = [name for name in annotations.classes if name_key(name) == UNKNOWN]
    given = find_labels(path, {run.source(name): name for name in run.table.names}, spec, unknown, labels.void)
    if given.spec.anomalies and (labels.min_dice or not has_unknown):
        fix = "Leave out --min-dice" if has_unknown else "Give labels of the classes"
        raise DataError(f"{path} marks only unknown objects, so it gives no Dice. {fix}.")
    verdicts, problems, with_unknown = [], [], bool(unknown) or given.spec.anomalies
    with_data = run.dice_by_name()
    for pair in progress_bar(given.labelled, "Reading labels", unit="image"):
        try:
            verdict = Verdict("missing")
            if pair.name in with_data:
                verdict = _judge(run, pair, given, picks, labels.min_dice or 0, with_unknown)
            verdicts.append((pair.name, verdict))
        except DataError as error:
            problems.append(str(error))
    refuse(problems)
    return verdicts


def _join(
    masks: Mapping[str, Verdict], marks: Mapping[str, Verdict], confirmed: Collection[str]
) -> dict[str, Verdict]:
    """A corrected mask outweighs a mark. A mark can judge an untouched draft, but does not make its areas true."""
    joined = dict(marks)
    for name, verdict in masks.items():
        mark = marks[name].mark if name in marks else None
        if verdict.untouched and (name not in confirmed or mark == "bad"):
            verdict = Verdict(mark or "missing", untouched=True)
        elif verdict.word == "missing" and mark == "bad":
            verdict = marks[name]
        joined[name] = replace(verdict, mark=mark)
    # Beside masks, good means a Dice, which a mark alone does not give.
    unmeasured = (name for name in marks.keys() - masks.keys() if masks and not marks[name].bad)
    return joined | dict.fromkeys(unmeasured, Verdict("missing", mark="good"))


def _check_can_read(path: Path) -> None:
    if not path.exists():
        hint = " A browser saves the page's file in its folder of downloads." if path.suffix == ".csv" else ""
        raise DataError(
            f"{path} is not a folder or a file. Give --labels masks, an export, or a CSV of marks.{hint}"
        )
    if path.is_file() and path.suffix.lower() in _UNREAD:
        raise DataError(f"{path} cannot be read as labels. {_UNREAD[path.suffix.lower()]}")


def _add(known: dict[str, Verdict], verdicts: Iterable[tuple[str, Verdict]], path: Path) -> None:
    for name, verdict in verdicts:
        earlier = known.setdefault(name, verdict)
        if verdict.is_open or verdict == earlier:
            continue
        if not earlier.is_open:
            raise DataError(f"{name} is labelled twice, and differently in {path}. Remove one of the two.")
        known[name] = verdict


def _confirmed(confirm: bool | Sequence[str], masks: Collection[str], run: RunFolder) -> Collection[str]:
    """The images whose drafts the user has checked."""
    if isinstance(confirm, bool):
        return masks if confirm else ()
    if strangers := dict.fromkeys(text for text in confirm if run.table.name_for(text) not in masks):
        raise ConfigError(
            f"--confirm names {format_list(strangers)}, which have no draft. Use the names in scores.csv."
        )
    return {str(run.table.name_for(text)) for text in confirm}


@contextmanager
def _advising_classes() -> Iterator[None]:
    """A finished run has no dataset whose settings could be changed."""
    try:
        yield
    except DataError as error:
        if "`mask_values`" not in str(error):
            raise
        raise DataError(
            f"{error}\nFor `decide`, give each class's value, as in --classes background=0 cell=255. If each "
            "object has its own number, write cell=rest."
        ) from error


def read_verdicts(labels: AuditLabels, run: RunFolder, picks: Picks) -> dict[str, Verdict]:
    """The verdict of each labelled image that has data, by its name."""
    with_data = run.dice_by_name()
    for path in labels.paths:
        _check_can_read(path)
    # Objects and areas need none.
    needs_dice = any(map(is_marks, labels.paths)) or (run is run.whole and not run.spec.objects)
    masks: dict[str, Verdict] = {}
    marks: dict[str, Verdict] = {}
    for path in labels.paths:
        if is_marks(path):
            _add(marks, _from_marks(path, run, labels.random_sample), path)
        elif labels.min_dice is None and needs_dice:
            raise ConfigError("Say with --min-dice how high a Dice makes an image good enough, such as 0.7.")
        else:
            with _advising_classes():
                _add(masks, _from_masks(path, run, picks, labels), path)
    _check_background(run, masks.values())
    verdicts = _join(masks, marks, _confirmed(labels.confirm, masks, run))
    if all(verdict.untouched and verdict.word == "missing" for verdict in verdicts.values()):
        raise DataError(
            f"The labels in {labels.paths[0]} are exactly the predictions, so the drafts have not been corrected. "
            "Correct them or, if you have checked them and they are all right, add --confirm."
        )
    if not (verdicts := {name: verdict for name, verdict in verdicts.items() if name in with_data}):
        raise DataError(f"No image that {labels.paths[0]} labels has any data. Give --labels other images.")
    return verdicts
