"""Which images are the random audit. Labels that may not be a random sample are refused."""

from collections.abc import Collection

import numpy as np
from scipy import stats

from mmseg_vbll.decisions import looks_random
from mmseg_vbll.errors import DataError
from mmseg_vbll.labels.problems import format_list
from mmseg_vbll.runs.audit_file import Picks, names_in
from mmseg_vbll.runs.folder import RunFolder

_DRAW = "Draw a sample with `mmseg-vbll pick --for audit`, and label that."
_OR_STATE = "If you drew your images at random from this whole run, add --random-sample."
# A sample that the user says is random is doubted only on evidence that is this unlikely.
_CHANCE = 1e-3


def _come_from(labelled: Collection[str], picked: Collection[str], run: RunFolder) -> bool:
    """Whether more of the labelled images are among those picked than chance would put there."""
    present = run.table.index.keys() & picked
    shared = len(present.intersection(labelled))
    return bool(stats.hypergeom.sf(shared - 1, len(run.table.names), len(present), len(labelled)) < _CHANCE)


def _check_looks_random(run: RunFolder, names: Collection[str]) -> None:
    scores = run.expected_dice()
    scored = np.flatnonzero(~np.isnan(scores))
    if not looks_random(
        scores[scored], np.searchsorted(scored, [run.table.index[name] for name in names]), _CHANCE
    ):
        raise DataError(
            f"The labelled images' expected Dice is unlike that of a random sample of {run.root}. {_DRAW}"
        )


def find_sample(run: RunFolder, picks: Picks, labelled: Collection[str], random_sample: bool) -> list[str]:
    """The audit's images, sorted. All that were drawn belong to it, so a missing label cannot take one out.

    `labelled` have data, and a label of any kind. With `random_sample`, the user has drawn them.
    """
    draws = picks.drawn_from(run.table)
    drawn, labelled = set(names_in(draws)), set(labelled)
    with_data = {run.table.names[index] for index in np.flatnonzero(~np.isnan(run.expected_dice()))}
    if not random_sample and drawn and (drawn <= labelled or len(labelled & drawn) >= len(labelled - drawn)):
        return sorted(drawn)
    if labelled == with_data:
        return sorted(labelled)
    if _come_from(labelled, picks.training, run):
        raise DataError(
            f"The labelled images were picked from {run.root} for training, and not at random. {_DRAW}"
        )
    if random_sample:
        # A part of a draw, even of an outdated one, is not a sample that the user drew.
        whole = (d.names for d in picks.draws if labelled <= {*d.names} or _come_from(labelled, d.names, run))
        sample = labelled.union(*whole) & with_data
        _check_looks_random(run, sample)
        return sorted(sample)
    if not drawn and picks.draws:
        cause = f"The images or the predictions in {run.root} have changed since its sample was drawn"
    else:
        cause = f"`pick` did not draw {format_list(sorted(labelled - drawn))} from {run.root}"
    raise DataError(f"{cause}, so the labels support no promise. {_DRAW} {_OR_STATE}")
