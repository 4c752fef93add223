"""From an audit's verdicts on objects to decisions on the others, and to counts with intervals."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mmseg_vbll.decisions import estimate_shares
from mmseg_vbll.objects import promises
from mmseg_vbll.runs.folder import RunFolder
from mmseg_vbll.runs.object_tables import ObjectDecisions
from mmseg_vbll.runs.object_verdicts import ClassVerdict

# Windows say too little of a class if their sides cut a larger share of its objects.
_MOST_CUT = 0.5
# So do labels whose void hides a larger share of its objects.
_MOST_HIDDEN = 0.05

Intervals = dict[tuple[str, int], Sequence[float]]


@dataclass(frozen=True)
class Total:
    """A class's objects in the whole run. A value is NaN where the audit does not support it.

    Attributes:
        predicted: how many the model gave.
        count: how many there are, by the audit.
        low: the lower end of its 95% interval.
        high: the upper.
        labelled: how many the audit's labels have, without those that a window cuts.
        missed: how many of those no predicted object matches.
    """

    predicted: int
    count: float = math.nan
    low: float = math.nan
    high: float = math.nan
    labelled: float = math.nan
    missed: float = math.nan


@dataclass(frozen=True)
class ObjectResult:
    """What `decide` found of a run's objects.

    Attributes:
        accept: how many to use unseen.
        review: how many to look at.
        real: how many of the audit's are real.
        false: how many are false.
        promise: what holds of the accepted ones. None if there are none.
        totals: by each class's name.
        has_intervals: whether counts.csv has them for every image.
        notes: sentences on what the audit could not do, or on what its figures mean.
    """

    accept: int
    review: int
    real: int
    false: int
    promise: str | None
    totals: dict[str, Total]
    has_intervals: bool
    notes: list[str]


class _Objects:
    """All of a run's objects, with a value of each in each array. A unit is an image or a window."""

    def __init__(self, run: RunFolder) -> None:
        self.units = list(run.dice_by_name())
        index, rows = {name: at for at, name in enumerate(self.units)}, []
        self.class_missed: dict[str, list[float]] = {}
        for at, image in enumerate(run.whole.table.names):
            # Unknown objects have no probability.
            self.class_missed[image] = [*run.whole.record(image).class_missed, 0]
            for number, found in enumerate(run.whole.objects(image), 1):
                unit = run.holder(image, found)
                sides = zip(run.cut_sides(unit), found.gaps_to(run.place(unit)[1]), strict=True)
                is_cut = any(goes_on and gap <= 0 for goes_on, gap in sides)
                rows.append((at, number, index[unit], found.label, found.pixels, is_cut, found.confidence))
        columns = np.array(rows, float).reshape(-1, 7).T
        self.image, self.number, self.unit, self.label, self.pixels, self.is_cut = columns[:6].astype(int)
        self.confidence = columns[6]
        self.with_data = [run.table.index[name] for name in self.units]

    def sums(self, label: int, values: np.ndarray | float = 1) -> np.ndarray:
        """For each unit, the sum of `values` over its objects of this class."""
        return np.bincount(self.unit, (self.label == label) * values, len(self.units))


def _image_intervals(
    run: RunFolder, objects: _Objects, label: int, audited: np.ndarray, verdicts: Sequence[ClassVerdict]
) -> Intervals:
    doubt, pixels = 1 - objects.confidence, run.table.numbers("pixels")[objects.with_data]
    missed = np.array([objects.class_missed[name][label] for name in objects.units])
    sums = promises.ImageSums(
        counts=objects.sums(label),
        pixels=objects.sums(label, objects.pixels),
        doubtful_counts=objects.sums(label, doubt),
        doubtful_pixels=objects.sums(label, doubt * objects.pixels),
        missed_pixels=missed * pixels,
        image_pixels=pixels,
    )
    true_counts = sums.counts[audited] + [each.count_error for each in verdicts]
    counts = promises.count_intervals(sums, audited, true_counts)
    areas = promises.area_intervals(sums, audited, np.array([each.pixels for each in verdicts]))
    return dict(zip(((name, label) for name in objects.units), np.vstack([counts, areas]).T.tolist(), strict=True))


def _scene_intervals(
    run: RunFolder, objects: _Objects, label: int, audited: np.ndarray, verdicts: Sequence[ClassVerdict]
) -> Intervals:
    """The windows that were drawn from one image are a random sample of that image's."""
    images, intervals = np.array([run.place(name)[0] for name in objects.units]), Intervals()
    counts, pixels = objects.sums(label), run.table.numbers("pixels")[objects.with_data]
    errors, doubts, true_pixels = np.transpose(
        [(each.count_error, each.count_doubt, each.pixels) for each in verdicts]
    )
    true_counts, true_shares = counts[audited] + errors, true_pixels / pixels[audited]
    names = run.spec.classes
    shares = run.table.numbers(f"share_{names[label]}")[objects.with_data] if label < len(names) else 0 * pixels
    for image in np.unique(images[audited]).tolist():
        windows, drawn = np.flatnonzero(images == image), images[audited] == image
        places = np.searchsorted(windows, audited[drawn])
        _, *count = promises.total_count(counts[windows], places, true_counts[drawn], doubts[drawn].mean())
        area = estimate_shares(shares[windows, None], places, true_shares[drawn, None], pixels[windows])
        intervals[image, label] = [*count, *(bound[0] * pixels[windows].sum() for bound in (area.low, area.high))]
    return intervals


def _judged_labels(
    run: RunFolder, objects: _Objects, verdicts: Collection[Mapping[int, ClassVerdict]], notes: list[str]
) -> list[int]:
    """The classes that the audit can speak of. `notes` gets the reason for each of the others."""
    labels = []
    for label, name in run.spec.object_names.items():
        if not any(label in each for each in verdicts):
            fix = " Say with --unknown which labels mark them." if label == len(run.spec.classes) else ""
            notes.append(f"No corrected mask judges the {name} objects, so they go to review.{fix}")
        elif objects.sums(label, objects.is_cut).sum() > _MOST_CUT * objects.sums(label).sum():
            notes.append(f"The windows cut most {name} objects, so they go to review. Draw larger windows.")
        else:
            labels.append(label)
    return labels


def _outcomes(
    objects: _Objects, verdicts: Mapping[str, Mapping[int, ClassVerdict]], labels: Sequence[int], risk: float
) -> np.ndarray:
    """A letter of `OUTCOMES` for each object. No window shows all of one that it cuts, so those go to review."""
    is_audited, outcomes = np.array([name in verdicts for name in objects.units]), np.full(len(objects.unit), "r")
    judged = np.flatnonzero(np.isin(objects.label, labels) & (objects.is_cut == 0))
    for at in judged[is_audited[objects.unit[judged]]]:
        verdict, number = verdicts[objects.units[objects.unit[at]]].get(objects.label[at]), objects.number[at]
        if verdict and number not in verdict.hidden:
            outcomes[at] = "t" if number in verdict.real else "f"
    false = outcomes[judged] != "t"
    accepted = promises.accept_objects(objects.confidence[judged], objects.unit[judged], false, is_audited, risk)
    outcomes[judged[accepted]] = "a"
    return outcomes


def _total(counts: np.ndarray, audited: np.ndarray, verdicts: Sequence[ClassVerdict]) -> Total:
    truth = counts[audited] + [verdict.count_error for verdict in verdicts]
    doubt = float(np.mean([verdict.count_doubt for verdict in verdicts]))
    labelled, real = sum(each.labelled for each in verdicts), sum(len(each.real) for each in verdicts)
    return Total(
        int(counts.sum()), *promises.total_count(counts, audited, truth, doubt), labelled, labelled - real
    )


def decide_objects(
    run: RunFolder, verdicts: Mapping[str, Mapping[int, ClassVerdict]], risk: float, conditions: str
) -> tuple[ObjectResult, ObjectDecisions]:
    """`verdicts` has each image or window of the random sample. One with none counts as all false.

    `conditions` ends the promise.
    """
    objects, notes = _Objects(run), list[str]()
    labels = _judged_labels(run, objects, verdicts.values(), notes)
    audited = np.flatnonzero([name in verdicts for name in objects.units])
    intervals_of = _image_intervals if run is run.whole else _scene_intervals
    totals, intervals = {}, Intervals()
    for label, name in run.spec.object_names.items():
        counts, each = objects.sums(label), [verdicts[objects.units[at]].get(label) for at in audited]
        totals[name], known = Total(int(counts.sum())), [verdict for verdict in each if verdict]
        # The images with no labels may be the very ones that are far off.
        if label not in labels or len(known) < len(each):
            continue
        if (hidden := sum(len(verdict.hidden) for verdict in known)) > _MOST_HIDDEN * counts[audited].sum():
            notes.append(
                f"Void hides {hidden:,} audited {name} objects, so there is no count. Label those places."
            )
            continue
        totals[name] = _total(counts, audited, known)
        intervals |= intervals_of(run, objects, label, audited, known)
        if any(verdict.by_shape for verdict in known):
            notes.append(
                f"The labels do not tell touching {name} objects apart, so they were split by shape, as predicted "
                "ones are. The figures are of those. New drafts, or a shape for each object, would tell."
            )

    outcomes = _outcomes(objects, verdicts, labels, risk)
    accept, review, real, false = (int((outcomes == letter).sum()) for letter in "artf")
    promise = (
        f"On average over audits, at most {100 * risk:g}% of the accepted objects are false, if {conditions}."
    )
    has_intervals = bool(intervals) and not np.isnan(list(intervals.values())).all(1).any()
    result = ObjectResult(accept, review, real, false, promise if accept else None, totals, has_intervals, notes)
    names, starts = run.whole.table.names, np.searchsorted(objects.image, range(1, len(run.whole.table.names)))
    letters = dict(zip(names, map("".join, np.split(outcomes, starts)), strict=True))
    return result, ObjectDecisions(letters, intervals)
