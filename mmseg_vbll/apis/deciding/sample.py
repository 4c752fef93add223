"""Which labelled images count as the random audit, and what speaks against their being one."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
from scipy import stats

from mmseg_vbll.apis.deciding.verdicts import Verdict
from mmseg_vbll.datasets.checks import some_of
from mmseg_vbll.decisions import looks_random
from mmseg_vbll.errors import DataError
from mmseg_vbll.outputs.audit_file import drawn_from, names_in, read_picks
from mmseg_vbll.outputs.finished_run import FinishedRun

_DRAW = "Draw a sample with `mmseg-vbll pick --for audit`."
_CHANCE = 0.01


@dataclass(frozen=True)
class Sample:
    """`indices` are places in the run's names. `pick` has `drawn` some, and draws others with `next_seed`."""

    indices: np.ndarray
    warnings: list[str]
    drawn: list[str]
    next_seed: int


def _unchanged_drafts(verdicts: list[Verdict]) -> list[str]:
    unchanged = sum(verdict.unchanged for verdict in verdicts)
    if unchanged and all(verdict.dice == 1 for verdict in verdicts):
        raise DataError(
            "The labels are exactly the predictions, so the drafts have not been corrected. Correct them or, if "
            "they are all right, mark them good on the review page."
        )
    warning = (
        f"{unchanged:,} of the {len(verdicts):,} audited images' labels are exactly the predictions. "
        "The promise does not hold if they are drafts that nobody checked."
    )
    return [warning] if unchanged > len(verdicts) / 10 else []


def _come_from(names: Collection[str], picked: Collection[str], run: FinishedRun) -> bool:
    """Whether more of the names are among those picked than chance would put there."""
    present = run.index.keys() & picked
    shared = len(present.intersection(names))
    return bool(stats.hypergeom.sf(shared - 1, len(run.names), len(present), len(names)) < _CHANCE)


def _doubts(run: FinishedRun, scores: np.ndarray, indices: np.ndarray, training: Collection[str]) -> list[str]:
    """For labels that `pick` did not draw."""
    if _come_from([run.names[index] for index in indices], training, run):
        return [f"The labelled images were picked for training, and not at random. {_DRAW}"]
    scored = np.flatnonzero(~np.isnan(scores))
    places = np.searchsorted(scored, indices)
    signs = {"their expected Dice differs from the others'": scores[scored], "their names lie together": scored}
    found = " and ".join(sign for sign, values in signs.items() if not looks_random(values, places))
    return [f"The labelled images do not look like a random sample: {found}. {_DRAW}"] if found else []


def find_sample(run: FinishedRun, scores: np.ndarray, verdicts: Mapping[str, Verdict]) -> Sample:
    """The recorded draws of which at least half is labelled or, with none, every labelled image."""
    recorded, training = read_picks(run.root)
    current = drawn_from(recorded, run.names)
    labelled = [draw for draw in recorded if 2 * sum(name in verdicts for name in draw.names) >= len(draw.names)]
    drawn = names_in(draw for draw in labelled if draw in current)
    names = [name for name in drawn or verdicts if name in verdicts and not np.isnan(scores[run.index[name]])]
    if not names:
        raise DataError("No labelled image has both data and labelled pixels. Give --labels other images.")
    indices = np.sort([run.index[name] for name in names])
    warnings = _unchanged_drafts([verdicts[name] for name in names])
    due = drawn or names_in(draw for draw in current if _come_from(names, draw.names, run))
    if skipped := [name for name in due if name not in verdicts]:
        warnings.append(
            f"{len(skipped):,} of the {len(due):,} drawn images have no label: {some_of(skipped)}. "
            "If the hard ones were skipped, the promise does not hold. Label them all."
        )
    if not drawn:
        warnings += _doubts(run, scores, indices, training)
    if labelled and not drawn:
        warnings.append(f"The run has gained or lost images since this sample was drawn from it. {_DRAW}")
    return Sample(indices, warnings, names_in(current), max((draw.seed for draw in current), default=-1) + 1)
