"""Estimate accuracy from checks: questions at random pixels, scored before they are learned from.

A check's answer has two notes in the journal: `check`, its number in the order of asking, and `right`, whether
it is the class that the model predicted there before the question was first shown.
"""

from scipy.special import betaincinv

from mmseg_vbll.io.annotations.answers import CANT_TELL, Journal
from mmseg_vbll.teaching.records import Accuracy

#: One question in this many is a check.
CHECK_EVERY = 5
# The latest checks count, since older ones scored a model that knew less.
LEAST_CHECKS, LATEST_CHECKS = 10, 50
_TAIL = 0.025


def check_numbers(journal: Journal) -> set[int]:
    """Those of all checks that were ever answered. One that was undone keeps its number."""
    strokes = (*journal.strokes.values(), *journal.undone.values())
    return {stroke.notes["check"] for stroke in strokes if "check" in stroke.notes}


def interval(right: int, count: int) -> tuple[float, float]:
    """Clopper and Pearson's 95% interval for a share."""
    low = betaincinv(right, count - right + 1, _TAIL) if right else 0
    high = betaincinv(right + 1, count - right, 1 - _TAIL) if right < count else 1
    return float(low), float(high)


def estimate(journal: Journal) -> tuple[Accuracy | None, str]:
    """The accuracy over the latest checks, if there are enough, and a sentence or two on it."""
    answers = (stroke for stroke in journal.strokes.values() if stroke.label != CANT_TELL)
    scores = {stroke.notes["check"]: stroke.notes["right"] for stroke in answers if "check" in stroke.notes}
    latest = sorted(scores)[-LATEST_CHECKS:]
    if len(latest) < LEAST_CHECKS:
        return None, (
            f"One question in {CHECK_EVERY} is at a random pixel, and tests the model before it learns from it. "
            f"The accuracy needs {LEAST_CHECKS} of those, and has {len(latest)}."
        )
    right, count = sum(scores[number] for number in latest), len(latest)
    skipped = sum(number > latest[0] for number in check_numbers(journal) - scores.keys())
    note = (
        f"The share of this folder's pixels at which the model agreed with you, on average over the last {count} "
        "random questions, with a 95% interval. It trails a model that is still improving, and says little of "
        "rare classes."
    )
    if skipped:
        note += f" It leaves out pixels whose class you cannot tell: {skipped} more such questions have no answer."
    return Accuracy(right / count, *interval(right, count), count, skipped), note
