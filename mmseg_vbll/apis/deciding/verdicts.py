"""What `decide --labels` says of each image: a reviewer's mark, or its Dice and its true class shares."""

import filecmp
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mmseg_vbll.apis.prediction.label_format import LabelFormat
from mmseg_vbll.apis.prediction.label_sources import find_labels
from mmseg_vbll.datasets.checks import Split, build_split_report, refuse, some_of
from mmseg_vbll.datasets.survey import Finding
from mmseg_vbll.decisions import background_of, dice
from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.files.decoding import decode, is_georeferenced
from mmseg_vbll.files.geotiff import check_same_grid
from mmseg_vbll.files.listing import Pairing
from mmseg_vbll.files.pairs import only_mask, read_mask_of
from mmseg_vbll.files.soft_edges import with_edges
from mmseg_vbll.files.tables import Table
from mmseg_vbll.outputs.finished_run import FinishedRun
from mmseg_vbll.progress import progress_bar

_MARKS = dict(good=False, bad=True)
# What to do with a file that is often given to --labels, by its suffix.
_UNREAD = {".zip": "Unzip it into a new folder, and give that."}
_UNREAD |= dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "Save it as CSV UTF-8, and give that.")


@dataclass(frozen=True)
class Verdict:
    """`unchanged` is true if the labels are exactly the prediction, although that has a boundary to correct."""

    bad: bool
    dice: float | None = None
    shares: np.ndarray | None = field(default=None, compare=False)
    unchanged: bool = False


def is_marks(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in (".csv", ".tsv", ".txt")


def _from_marks(path: Path, run: FinishedRun) -> Iterator[tuple[str, Verdict]]:
    table = Table.read(path)
    table.header = [name.lower() for name in table.header]
    cells, marks = table.column("name"), table.column("mark")
    if cells is None or marks is None:
        raise DataError(f"{path} needs the columns name and mark. Put those words in its first line.")
    # Two models' audits of the same images hold the same names, and both are downloaded as audit.csv.
    models = {cell.strip() for cell in table.column("model") or ()} - {""}
    if "model" in run.about and models - {f"m{run.about['model'][:12]}"}:
        raise DataError(
            f"{path} judges the predictions of another model, or of other settings, than {run.root} holds. "
            "Give the file from this run's page, which a browser may have saved as audit (1).csv."
        )
    marked = [(cell, mark.strip().lower()) for cell, mark in zip(cells, marks, strict=True) if mark.strip()]
    if unclear := {mark: None for _, mark in marked if mark not in _MARKS}:
        raise DataError(f"{path} has the marks {some_of(unclear)}. Write good or bad, or leave the cell empty.")
    if strangers := [cell for cell, _ in marked if run.name_for(cell) not in run.index]:
        raise DataError(
            f"{path} names images that {run.root} lacks: {some_of(strangers)}. Use the names in its scores.csv."
        )
    if not marked:
        raise DataError(f"{path} has no marks. Write good or bad beside the images that you have looked at.")
    return ((str(run.name_for(cell)), Verdict(_MARKS[mark])) for cell, mark in marked)


def _turn(image: Path, orientation: str | None) -> int:
    """The image's EXIF orientation. Masks that lie upright can do without the image."""
    if is_georeferenced(image) or (orientation != "stored" and not image.is_file()):
        return 1
    return decode(image).orientation


def _from_masks(
    path: Path, run: FinishedRun, min_dice: float, void: Sequence[object]
) -> list[tuple[str, Verdict]]:
    if path.resolve().is_relative_to((run.root / "labels").resolve()):
        raise DataError(f"{path} holds the predictions themselves. Give --labels the true labels of a sample.")
    expected, count = LabelFormat.of_run(run.about), len(run.classes)
    source = find_labels(path, {run.source(name): name for name in run.names}, expected, (), void)
    if source.anomalies:
        raise DataError(f"{path} marks only unknown objects, so it gives no Dice. Give labels of the classes.")
    pairs, encoding = [pair for pair in source.pairs if pair.masks], source.encoding
    for pair in pairs:
        if any(isinstance(m, Path) and pair.image.is_file() and filecmp.cmp(m, pair.image) for m in pair.masks):
            raise DataError(f"{path} holds the image {pair.name} itself. Give --labels the masks, or the export.")
    orientation = "upright" if source.upright else expected.masks.orientation
    split = Split("given", Pairing(pairs), run.classes, encoding, orientation, palette=expected.palette)
    verdicts, findings, problems, empty = [], [], [], []
    for pair in progress_bar(pairs, "Reading labels", unit="image"):
        labels, turn = run.labels(pair.name), _turn(pair.image, orientation)
        valid = labels < count
        try:
            mask = read_mask_of(pair.image, own := only_mask(pair), labels.shape, turn, orientation, valid)
            split.labels_of(with_edges(mask) if encoding.soft_edges else mask.content)
            if isinstance(own, Path) and is_georeferenced(pair.image):
                check_same_grid(pair.image, own)
        except DataError as error:
            problems.append(str(error))
            continue
        findings.append(Finding(pair, labels.shape, turn != 1, None, mask.content))
        truth = encoding.apply(mask)
        known = valid & (truth < count) & (truth != encoding.ignore_index)
        if not known.any():
            empty.append(pair.name)
            continue
        labels, truth = labels[known], truth[known]
        own_dice = dice(labels, truth, count, background_of(run.classes))
        shares = np.bincount(truth, minlength=count) / len(truth)
        unchanged = bool((labels == truth).all() and labels.min() < labels.max())
        verdicts.append((pair.name, Verdict(own_dice < min_dice, own_dice, shares, unchanged)))
    # To leave out the images with faulty labels would make the sample less than random.
    refuse(problems)
    refuse(build_split_report(split, findings).problems)
    if empty:
        print(f"These images' labels are all void, and are left out: {some_of(empty)}.", file=sys.stderr)
    return verdicts


def read_verdicts(
    paths: Sequence[Path], run: FinishedRun, min_dice: float | None, void: Sequence[object]
) -> dict[str, Verdict]:
    """By image name. The paths are all files of marks, or all masks and exports."""
    for path in (path for path in paths if not path.exists()):
        hint = " A browser saves the page's file in its folder of downloads." * (path.suffix == ".csv")
        raise DataError(
            f"{path} is not a folder or a file. Give --labels masks, an export, or a CSV of marks.{hint}"
        )
    for path in (path for path in paths if path.is_file() and path.suffix.lower() in _UNREAD):
        raise DataError(f"{path} cannot be read as labels. {_UNREAD[path.suffix.lower()]}")
    if len(set(map(is_marks, paths))) != 1:
        raise ConfigError("--labels takes either marks or masks, since they judge an image differently. Give one.")
    found: dict[str, Verdict] = {}
    for path in paths:
        if is_marks(path):
            verdicts = list(_from_marks(path, run))
        elif min_dice is None:
            raise ConfigError("Say with --min-dice how high a Dice makes an image good enough, such as 0.7.")
        else:
            verdicts = _from_masks(path, run, min_dice, void)
        for name, verdict in verdicts:
            if found.setdefault(name, verdict) != verdict:
                raise DataError(f"{name} is labelled twice, and differently in {path}. Remove one of the two.")
    return found
