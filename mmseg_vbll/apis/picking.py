"""Choose images of a run to label, and export them with their predictions as drafts."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmseg_vbll.decisions import choose_for_training, draw_audit, training_candidates
from mmseg_vbll.errors import ConfigError, DataError, format_list
from mmseg_vbll.io.annotations import Draft, write_drafts
from mmseg_vbll.io.atomic import replace_together, write_text
from mmseg_vbll.io.duplicates import thumbnail_of
from mmseg_vbll.io.listing import FOLDERS
from mmseg_vbll.log import logger, progress_bar
from mmseg_vbll.objects.settings import UNKNOWN
from mmseg_vbll.runs.audit import AUDIT, Draw, Picks, draft_checksum, names_in
from mmseg_vbll.runs.drafting import drafted
from mmseg_vbll.runs.folder import RunFolder
from mmseg_vbll.runs.page import read_decisions, refresh_page, write_decisions
from mmseg_vbll.runs.windows import WindowedRun

PURPOSES = ("audit", "training")
_VOID = 255


@dataclass(frozen=True)
class PickResult:
    """The `names` that were picked from `images`.

    For an audit, `earlier` counts those that other seeds drew, and `replaced` those that this seed drew before.
    With a `window`, all these are of windows. `has_objects` says whether the run, and so each draft, has objects.
    """

    names: list[str]
    images: int
    earlier: int
    out_dir: Path | None
    replaced: int = 0
    has_objects: bool = False


def _check_count(count: int, available: int, run: RunFolder) -> None:
    if count > available:
        units, other = (
            ("images", " or, to audit parts of large ones, --window") if run is run.whole else ("windows", "")
        )
        raise ConfigError(
            f"{run.root} has only {available:,} {units} to pick from. Give a --count up to that{other}."
        )


def _for_audit(run: RunFolder, draws: Sequence[Draw], count: int, seed: int) -> list[str]:
    scored = list(run.dice_by_name())
    # A seed that is given again must see what it saw the first time.
    place = next((place for place, draw in enumerate(draws) if draw.seed == seed), len(draws))
    before = set(names_in(draws[:place]))
    taken = [index for index, name in enumerate(scored) if name in before]
    _check_count(count, len(scored) - len(taken), run)
    return [scored[index] for index in draw_audit(len(scored), count, seed, taken)]


def _check_not_cut_short(run: RunFolder, draws: Sequence[Draw], count: int, seed: int) -> None:
    """Refuse to drop images whose verdicts are known, which would bias the audit."""
    decisions = read_decisions(run.root)
    decided = {*decisions.get("audited", ()), *decisions.get("sample", ())}
    for draw in draws:
        if draw.seed == seed and decided.intersection(draw.names[count:]):
            raise ConfigError(
                f"`decide` has used the {len(draw.names):,} images that seed {seed} drew from {run.root}, so "
                "they stay in the audit. Give a --count of at least that, or another --seed to add images."
            )


def _record(run: RunFolder, picks: Picks) -> None:
    """Write audit.json, and show its random sample of images on the page."""
    audit = names_in(picks.drawn_from(run.whole.table))
    with replace_together(run.root) as folder:
        write_text(folder / AUDIT, picks.as_json())
        refresh_page(run.root, folder)
        write_decisions(folder, **read_decisions(run.root) | dict(audit=audit))


def _for_training(run: RunFolder, count: int, seed: int) -> list[str]:
    usable = np.flatnonzero(~np.isnan(run.table.numbers("expected_error")))
    _check_count(count, len(usable), run)
    # A plain model has no epistemic map to rank by.
    information = -run.table.numbers(
        "label_next_rank" if "label_next_rank" in run.table.columns else "review_rank"
    )
    candidates = usable[training_candidates(information[usable], count, seed)]
    names = [run.table.names[index] for index in candidates]
    thumbnails = (thumbnail_of(run.picture(name), None) for name in progress_bar(names, "Comparing", unit="image"))
    descriptors = [np.zeros(16 * 16) if thumbnail is None else thumbnail.ravel() for thumbnail in thumbnails]
    return [names[index] for index in choose_for_training(information[candidates], descriptors, count)]


def _drafts(run: RunFolder, names: Sequence[str], picks: Picks, with_unknown: bool) -> Iterator[Draft]:
    windows, count = run if isinstance(run, WindowedRun) else None, len(run.spec.classes)
    for name in progress_bar(sorted(names) if windows else names, "Exporting", unit="image"):
        labels, objects = drafted(run, name, with_unknown)
        picks.drafts[name] = sorted({*picks.drafts.get(name, ()), draft_checksum(labels, count)})
        labels = np.select([labels == count, labels > count], [_VOID, count], labels).astype(labels.dtype)
        picture, grid = functools.partial(run.picture, name), windows.grid(name) if windows else None
        yield Draft(name, run.source(name), labels, picture, objects, bool(windows), grid)
    # Before the folder appears, so that a kill never leaves drafts that the run does not know of.
    _record(run, picks)


def pick(
    run_dir: str | Path,
    count: int,
    purpose: str,
    out_dir: str | Path | None = None,
    *,
    format: str = "png",
    seed: int = 0,
    window: int | None = None,
) -> PickResult:
    """Choose images to label.

    Args:
        run_dir: the folder that `predict` wrote.
        count: how many images.
        purpose: 'audit' draws them at random, and records the draw for `decide` and the page. 'training' chooses
            informative ones that differ from each other.
        out_dir: a new folder for the images and their drafts. An audit that is marked on the page needs none.
        format: 'png', 'labelme', 'coco' or 'cvat'.
        seed: the same seed gives the same images. For an audit, another seed adds to those already drawn.
        window: for an audit, draw square windows with this side, in pixels, from inside the images.
    """
    root, out = Path(run_dir), None if out_dir is None else Path(out_dir)
    if purpose not in PURPOSES:
        raise ConfigError(f"The purpose {purpose!r} is unknown. Choose from {', '.join(PURPOSES)}.")
    if count < 1 or seed < 0:
        raise ConfigError(f"The count is {count} and the seed {seed}. Give a count from 1, and a seed from 0.")
    if out is None and purpose == "training":
        raise ConfigError("Images for training need a folder to go to. Add --out.")
    if window is not None and (purpose != "audit" or out is None):
        raise ConfigError("--window draws an audit whose drafts you correct. Give it with --for audit and --out.")
    if out is None and format != "png":
        raise ConfigError(f"Drafts in the format {format} need a folder to go to. Add --out.")
    if out and any(out.resolve().is_relative_to((root / name).resolve()) for name in FOLDERS):
        raise DataError(f"{out} lies among the run's own outputs. Choose another folder.")
    with (
        RunFolder.locked(root) as whole,
        nullcontext(whole) if window is None else WindowedRun(whole, window) as run,
    ):
        picks = Picks.read(root)
        draws = picks.drawn_from(run.table) if purpose == "audit" else []
        _check_not_cut_short(run, draws, count, seed)
        if window and (others := {draw.window for draw in picks.draws} - {None, window}):
            logger.info(
                f"These windows are a new audit. They do not add to those of {format_list(others)} pixels."
            )
        if purpose == "audit":
            names = _for_audit(run, draws, count, seed)
            new = Draw.of(seed, names, run.table, window=window, objects=whole.stored.get("objects"))
            if same_seed := [draw for draw in draws if draw.seed == seed]:
                picks.draws[picks.draws.index(same_seed[0])] = new
            else:
                picks.draws.append(new)
        else:
            names = _for_training(run, count, seed)
            picks.training = sorted({*picks.training, *names})
        if out:
            # In training data, unknown objects would become a class.
            with_unknown = purpose == "audit" and len(run.spec.classes) in run.spec.object_names
            classes = [*run.spec.classes, *[UNKNOWN] * with_unknown]
            drafts = _drafts(run, names, picks, with_unknown)
            objects = [name for name in run.spec.object_names.values() if name in classes]
            write_drafts(format, out, drafts, classes, run.spec.palette, run.spec.background, objects)
        else:
            _record(run, picks)
    earlier = {*names_in(draw for draw in draws if draw.seed != seed)} - {*names}
    replaced = sum(len(draw.names) for draw in draws if draw.seed == seed and draw.names != names)
    return PickResult(names, len(run.table.names), len(earlier), out, replaced, bool(run.spec.objects))
