"""Write a config for a folder of images and masks, or for a labelling tool's export."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock
from PIL import Image

from mmseg_vbll.apis.initialisation.backbones import choose_backbone
from mmseg_vbll.apis.initialisation.background import choose_background
from mmseg_vbll.apis.initialisation.bands import choose_image_format
from mmseg_vbll.apis.initialisation.classes import ClassFlags, find_classes
from mmseg_vbll.apis.initialisation.config import Plan
from mmseg_vbll.apis.initialisation.contact_sheet import draw_contact_sheet
from mmseg_vbll.apis.initialisation.exports import Classes, ExportLayout, Layout, export_classes, find_data
from mmseg_vbll.apis.initialisation.options import DEFAULT_VAL_SHARE, InitOptions
from mmseg_vbll.apis.initialisation.splitting import SplitData, check_no_test_folder, drop_copies, hold_out
from mmseg_vbll.datasets.checks import Split, SplitReport, check_class_counts, note_duplicates, report_files
from mmseg_vbll.datasets.scan import PairStats, scan_pairs
from mmseg_vbll.errors import DataError, format_list, refuse
from mmseg_vbll.io.annotations.annotation_set import split_of
from mmseg_vbll.io.annotations.class_names import first_bad_name
from mmseg_vbll.io.atomic import atomic_write
from mmseg_vbll.io.image_format import ImageFormat
from mmseg_vbll.io.listing import CONTACT_SHEET, Pair
from mmseg_vbll.labels import MaskEncoding, MaskSpec
from mmseg_vbll.labels.by_name import join_drafts, without_drafts

# Reads masks before their classes are known.
_ANY_VALUES = MaskSpec([], MaskEncoding({}, False, 255, soft_edges=True))


@dataclass(frozen=True)
class InitResult:
    """What `init` wrote.

    Attributes:
        config: the config.
        checkpoint: where `train` will leave the last checkpoint.
        decisions: a sentence for each choice, by subject, such as "classes".
        splits: each split's class frequencies and warnings.
        frozen: whether the backbone is frozen, so that `fit` takes the place of `train`.
        contact_sheet: a picture of a few training images with their masks.
    """

    config: Path
    checkpoint: Path
    decisions: dict[str, str]
    splits: list[SplitReport]
    frozen: bool = False
    contact_sheet: Path | None = None


def _scan(pairs: Sequence[Pair], spec: MaskSpec, title: str, options: InitOptions) -> list[PairStats]:
    # Without --value-range, the format is still to be chosen from these images.
    check_format = options.value_range is not None
    return scan_pairs(pairs, spec, options.image_format, f"Reading {title}", check_format)


def _read_splits(
    layout: Layout, drafts: Sequence[Path], spec: MaskSpec, options: InitOptions
) -> dict[str, SplitData]:
    """Pair and scan each split's files, apart from the drafts."""
    pairings = {name: without_drafts(layout.pairing(name), drafts) for name in layout.splits}
    refuse([f"The {name} split of {options.data} has no images." for name in pairings if not pairings[name].pairs])
    if layout.may_hide_test_set:
        check_no_test_folder(Path(os.path.abspath(layout.root)), pairings["train"], options.train_on)
    return {
        name: SplitData(pairing, _scan(pairing.pairs, spec, name, options)) for name, pairing in pairings.items()
    }


def _usable(splits: dict[str, SplitData], skip_bad: bool) -> list[PairStats]:
    """Return the pairs with no problem. Refuses the others, unless skipping is allowed and empties no split."""
    problems = [problem for split in splits.values() for stats in split.scanned for problem in stats.problems]
    if any(all(stats.problems for stats in split.scanned) for split in splits.values()):
        refuse(problems)
    if not skip_bad:
        refuse(problems, "To leave these images out, add --skip-bad.")
    return [stats for split in splits.values() for stats in split.scanned if not stats.problems]


def _note_unknown_values(spec: MaskSpec, scanned: Sequence[PairStats]) -> None:
    """Add a problem to each pair whose mask has a value of no class."""
    for stats in scanned:
        if not stats.problems:
            try:
                stats.count_labels(spec)
            except DataError as error:
                stats.problems.append(str(error))


def _read_classes(
    layout: Layout, drafts: Sequence[Path], options: InitOptions
) -> tuple[Classes, dict[str, SplitData]]:
    """Scan the splits, and take the classes from the export's names or else from the masks' values."""
    classes: Classes
    if isinstance(layout, ExportLayout) and (by_name := export_classes(layout.annotations, options)):
        classes = by_name
        splits = _read_splits(layout, drafts, classes.spec(options.mask_orientation), options)
    else:
        # Mistyped flags are refused before the long read.
        flags = ClassFlags.parse(options)
        splits = _read_splits(layout, drafts, replace(_ANY_VALUES, orientation=options.mask_orientation), options)
        masks = [stats.mask for stats in _usable(splits, skip_bad=True) if stats.mask]
        classes = find_classes(masks, flags, str(layout.root), layout.resembles)
    if (bad := first_bad_name(classes.names)) is not None:
        raise DataError(
            f"{options.data} has the class {bad!r}, which is empty, repeated or unprintable. Rename it."
        )
    _note_unknown_values(classes.spec(options.mask_orientation), _usable(splits, skip_bad=True))
    return classes, splits


def _add_drafts(
    splits: dict[str, SplitData], drafts: Sequence[Path], root: Path, spec: MaskSpec, options: InitOptions
) -> MaskSpec:
    """Join each folder of drafts to the split that it lies in, or to 'train'. Returns a spec for them too."""
    folders: dict[str, list[Path]] = {name: [] for name in splits}
    for folder in drafts:
        folders.get(split_of(os.path.relpath(folder.parent, root)), folders["train"]).append(folder)
    for name, split in splits.items():
        split.pairing, spec = join_drafts(split.pairing, spec, folders[name])
        added = _scan(split.pairing.pairs[len(split.scanned) :], spec, "drafts", options)
        _note_unknown_values(spec, added)
        split.scanned += added
        split.drafts = [os.path.relpath(folder, root) for folder in folders[name]]
    return spec


def _check_splits(splits: dict[str, SplitData], spec: MaskSpec, image_format: ImageFormat) -> list[SplitReport]:
    """Run the checks that `train` will, and refuse any problem."""
    reports = []
    for name in sorted(splits, key=["train", "val", "test"].index):
        split = Split(name, splits[name].pairing, spec.classes, spec, image_format)
        reports.append(report_files(split, splits[name].scanned))
        check_class_counts([split], reports[-1:])
    refuse([problem for report in reports for problem in report.problems])
    note_duplicates(reports)
    return reports


def _save(source: str, sheet: Image.Image, options: InitOptions) -> Path:
    """Write the config and its contact sheet, and return the sheet's path. No other config's sheet stays there."""
    out = options.out
    sheet_path, lock = out.with_name(out.stem + CONTACT_SHEET), out.with_name(f".{out.name}.lock")
    out.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(lock):
        # Another `init` may have taken the name while this one read the data.
        options.check_out_is_free()
        with atomic_write(sheet_path) as file:
            sheet.save(file, "JPEG", quality=90, subsampling=0)
            file.flush()
            with atomic_write(out) as config:
                config.write(source.encode(errors="backslashreplace"))
                config.flush()
                sheet_path.unlink(missing_ok=True)
    with suppress(OSError):
        lock.unlink()
    return sheet_path


def init(
    data: str | Path,
    out: str | Path,
    *,
    classes: Sequence[str] | None = None,
    void: Sequence[object] | None = None,
    head: str = "het-vbll",
    backbone: str = "mit-b0",
    weights: str | Path | None = None,
    images: str | None = None,
    masks: str | None = None,
    mask_suffix: str | None = None,
    mask_orientation: str | None = None,
    value_range: Sequence[float] | None = None,
    bands: Sequence[int] | None = None,
    picture_bands: Sequence[int] | None = None,
    no_data: float | None = None,
    val_share: float = DEFAULT_VAL_SHARE,
    seed: int = 0,
    scale: float = 1.0,
    crop: int | None = None,
    steps: int | None = None,
    hardware: str | None = None,
    overwrite: bool = False,
    skip_bad: bool = False,
    background: str | None = None,
    train_on: Sequence[str] = (),
) -> InitResult:
    """Write a config for a folder or an export, which is only read. The arguments are `init`'s flags."""
    return _write_config(InitOptions(**locals()))


def _write_config(options: InitOptions) -> InitResult:
    layout, drafts = find_data(options)
    backbone = choose_backbone(options)
    classes, splits = _read_classes(layout, drafts, options)
    classes, background, reason = choose_background(classes, _usable(splits, options.skip_bad), options)
    spec = replace(classes.spec(options.mask_orientation), background=background)
    spec = _add_drafts(splits, drafts, layout.root, spec, options)

    usable, warnings = _usable(splits, options.skip_bad), layout.warnings(drafts)
    for split in splits.values():
        bad = [stats for stats in split.scanned if stats.problems]
        split.exclude([stats.pair.file_name for stats in bad])
        warnings += [f"Left out: {stats.problems[0]}" for stats in bad]
    copies = drop_copies(splits)
    holdout = {} if "val" in splits else hold_out(splits, layout.root, options)

    image_format = choose_image_format(usable, splits["train"].scanned, options)
    reports = _check_splits(splits, spec, image_format)
    reports[0].warnings += warnings

    plan = Plan(options, layout, splits, holdout, classes, background, image_format, backbone)
    sheet = _save(plan.config_source(), draw_contact_sheet(splits["train"].scanned, spec, image_format), options)
    background_name = "none" if background is None else classes.names[background]
    notes = dict(background=f"{background_name}, {reason} (--background). Dice scores every other class")
    if copies:
        notes["copies"] = f"left out of train, since val or test has them too: {format_list(copies)}"
    checkpoint = Path("work_dirs", options.out.stem, f"iter_{plan.steps}.pth")
    return InitResult(options.out, checkpoint, plan.summary(notes), reports, bool(backbone.frozen_source), sheet)
