"""Write a config for a folder of images and masks, or for a labelling tool's export."""

import dataclasses
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from filelock import FileLock
from mmseg.datasets import PascalVOCDataset
from PIL import Image

from mmseg_vbll.apis.initialisation.backbones import choose_backbone
from mmseg_vbll.apis.initialisation.background import find_background, parse_background
from mmseg_vbll.apis.initialisation.bands import choose_image_format
from mmseg_vbll.apis.initialisation.classes import (
    Classes,
    check_count,
    class_file_of,
    find_classes,
    parse_classes,
    parse_void,
)
from mmseg_vbll.apis.initialisation.examples import draw_examples
from mmseg_vbll.apis.initialisation.exports import ExportClasses, ExportLayout, export_classes, find_data
from mmseg_vbll.apis.initialisation.layout import Layout, check_no_test_folder
from mmseg_vbll.apis.initialisation.plan import Plan
from mmseg_vbll.apis.initialisation.schedule import choose_schedule
from mmseg_vbll.apis.initialisation.source import config_source
from mmseg_vbll.apis.initialisation.splitting import (
    DEFAULT_SHARE,
    choose_holdout,
    copies_in_train,
    earlier_holdout,
)
from mmseg_vbll.datasets import CityscapesLabelIdsDataset
from mmseg_vbll.datasets.checks import Split, SplitReport, build_split_report, count_labels, note_duplicates
from mmseg_vbll.datasets.folder import holdout_hashes
from mmseg_vbll.datasets.survey import PairStats, Survey
from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.io.annotations.class_files import first_bad_name
from mmseg_vbll.io.annotations.draft_list import FILE_NAME
from mmseg_vbll.io.annotations.export import split_of
from mmseg_vbll.io.atomic import atomic_write
from mmseg_vbll.io.image_format import ImageFormat
from mmseg_vbll.io.listing import CONTACT_SHEET, Pair, list_files
from mmseg_vbll.io.masks import ORIENTATIONS
from mmseg_vbll.labels import MaskEncoding, MaskSpec
from mmseg_vbll.labels.drafts import drafts_among, join_drafts, without_drafts
from mmseg_vbll.labels.problems import format_list, refuse
from mmseg_vbll.layers.posterior import VARIANTS
from mmseg_vbll.models.tiling.windows import LEAST_SIDE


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


def _check_free(out: Path, overwrite: bool) -> None:
    if out.exists() and not overwrite:
        raise DataError(f"{out} exists. Choose another name, or add --overwrite.")


def _write(out: Path, source: str, sheet: Image.Image, overwrite: bool) -> Path:
    """Write the config and its contact sheet. A config is never left beside another one's sheet."""
    sheet_path, lock = out.with_name(out.stem + CONTACT_SHEET), out.with_name(f".{out.name}.lock")
    out.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(lock):
        # Another `init` may have taken the name while this one read the data.
        _check_free(out, overwrite)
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


def _check_options(out: Path, overwrite: bool, choices: dict[str, tuple], limits: dict[str, tuple]) -> None:
    if out.suffix != ".py" or "." in out.stem:
        raise ConfigError(f"mmengine cannot read a config named {out.name}. End it in .py, with no other dot.")
    _check_free(out, overwrite)
    for flag, (value, allowed) in choices.items():
        if value is not None and value not in allowed:
            raise ConfigError(f"{flag} {value} is unknown. Choose from {', '.join(allowed)}.")
    for flag, (value, above, below) in limits.items():
        if value is not None and not above < value < below:
            raise ConfigError(f"{flag} {value} is out of range. Choose a value above {above} and under {below}.")


def _drop_unlabelled_test(layout: Layout) -> Layout:
    """Cityscapes and many contests publish test images without their labels."""
    test = layout.pairing("test") if "test" in layout.splits else None
    blank = test and not (test.unused or any(pair.masks for pair in test.pairs))
    if blank or layout.mask_ending.startswith("_gtFine"):
        return dataclasses.replace(layout, splits={k: v for k, v in layout.splits.items() if k != "test"})
    return layout


def _cityscapes() -> Classes:
    about, settings = CityscapesLabelIdsDataset.METAINFO, CityscapesLabelIdsDataset.SETTINGS
    values, void = settings["mask_values"], settings["void_values"]
    return Classes(list(about["classes"]), values, void, about["palette"], remark="The names are Cityscapes'.")


def _mask_classes(
    layout: Layout | ExportLayout,
    findings: Sequence[PairStats],
    given: Sequence[str] | None,
    void: Sequence[object] | None,
) -> Classes:
    """The classes of masks that are read by value."""
    named, void_values = None if given is None else parse_classes(given), parse_void(void)
    masks, is_plain = [finding.mask for finding in findings if finding.mask], isinstance(layout, Layout)
    if isinstance(layout, Layout) and layout.mask_ending == "_gtFine_labelIds" and given is void is None:
        return _cityscapes()
    like_camvid = isinstance(layout, Layout) and layout.splits["train"].masks.name == "trainannot"
    found = find_classes(masks, named, void_values, str(layout.root), like_camvid)
    if not is_plain and named is None and (found.values, found.void) == (list(range(21)), [255]):
        names = list(PascalVOCDataset.METAINFO["classes"])
        return dataclasses.replace(found, names=names, remark="The names are PASCAL VOC's.")
    if named and None in named.values():
        check_count(found, masks, class_file_of(given))
    return found


def _note_unreadable(spec: MaskSpec, findings: Sequence[PairStats]) -> None:
    for finding in (finding for finding in findings if not finding.problems):
        try:
            count_labels(spec, finding)
        except DataError as error:
            finding.problems.append(str(error))


def _settle_background(
    found: Classes | ExportClasses, findings: Sequence[PairStats], classes: Sequence[str] | None, given: str | None
) -> tuple[Classes | ExportClasses, int | None, str]:
    """The classes, of which two with no names may have swapped theirs, the background, and why it is that."""
    spec = found.spec(None)
    if given is not None:
        return found, parse_background(given, found.names), "as asked"
    if isinstance(found, ExportClasses) and (found.export.has_shapes or found.export.originals):
        return found, spec.background, "by what is left undrawn"
    if isinstance(found, Classes) and classes is None and found.names == ["background", "foreground"]:
        index, reason = find_background(dataclasses.replace(spec, background=None), findings, False)
        return dataclasses.replace(found, names=found.names[:: -1 if index else 1]), index, reason
    by_order = isinstance(found, Classes) and classes is not None and None in parse_classes(classes).values()
    return found, *find_background(spec, findings, by_order)


def _usable(findings: dict[str, list[PairStats]], skip_bad: bool) -> dict[str, list[PairStats]]:
    """Each split's findings that have no problem. Refuses any others, unless they are to be skipped."""
    good = {split: [finding for finding in found if not finding.problems] for split, found in findings.items()}
    problems = [problem for found in findings.values() for finding in found for problem in finding.problems]
    if not all(good.values()):
        refuse(problems)
    if not skip_bad:
        refuse(problems, "To leave these images out, add --skip-bad.")
    return good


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
    val_share: float = DEFAULT_SHARE,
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
    out, hardware = Path(out), hardware or ("gpu" if torch.cuda.is_available() else "cpu")
    _check_options(
        out,
        overwrite,
        {
            "--head": (head, VARIANTS),
            "--mask-orientation": (mask_orientation, ORIENTATIONS),
            "--hardware": (hardware, ("cpu", "gpu")),
        },
        {
            "--val-share": (val_share, 0, 1),
            "--scale": (scale, 0, 16),
            "--crop": (crop, LEAST_SIDE - 1, 2**14),
            "--steps": (steps, 0, 10**9),
            "--seed": (seed, -1, 2**31),
        },
    )
    asked = ImageFormat(value_range, bands, no_data=no_data)
    classes = [classes] if isinstance(classes, str) else classes
    void = [void] if isinstance(void, str | int) else void
    root = Path(os.path.abspath(data))
    drafts = drafts_among((f for f in list_files(root) if f.name == FILE_NAME), root) if root.is_dir() else []
    layout = find_data(Path(data), images, masks, mask_suffix, drafts)
    root = Path(os.path.abspath(layout.root))
    chosen = root / layout.splits["train"].images if isinstance(layout, Layout) else root
    drafts = [folder for folder in drafts if not chosen.is_relative_to(folder)]
    found: Classes | ExportClasses | None = None
    if isinstance(layout, ExportLayout):
        found = export_classes(layout.export, classes, void)
    else:
        layout = _drop_unlabelled_test(layout)
    if found is None:
        # Mistyped flags are refused before the long read.
        parse_void(void)
        if classes is not None:
            parse_classes(classes)
    network = choose_backbone(backbone, None if weights is None else Path(weights))

    pairings = {split: without_drafts(layout.pairing(split), drafts) for split in layout.splits}
    refuse([f"The {split} split of {data} has no images." for split in pairings if not pairings[split].pairs])
    if isinstance(layout, Layout) or not (layout.export.originals or layout.splits["train"] != "train"):
        check_no_test_folder(root, pairings["train"], [train_on] if isinstance(train_on, str) else train_on)

    def scan(spec: MaskSpec, pairs: Sequence[Pair], title: str) -> list[PairStats]:
        return Survey(spec, asked, scaled=value_range is not None).of_all(pairs, f"Reading {title}")

    any_values = MaskSpec([], MaskEncoding({}, False, 255, soft_edges=True), orientation=mask_orientation)
    spec = found.spec(mask_orientation) if found else any_values
    read = {split: scan(spec, pairing.pairs, split) for split, pairing in pairings.items()}
    everything = [finding for own in _usable(read, True).values() for finding in own]
    found = found or _mask_classes(layout, everything, classes, void)
    if (bad := first_bad_name(found.names)) is not None:
        raise DataError(f"{data} has the class {bad!r}, which is empty, repeated or unprintable. Rename it.")
    _note_unreadable(found.spec(mask_orientation), everything)
    everything = [finding for own in _usable(read, skip_bad).values() for finding in own]
    found, background_index, reason = _settle_background(found, everything, classes, background)
    spec = dataclasses.replace(found.spec(mask_orientation), background=background_index)

    joined: dict[str, list[Path]] = {split: [] for split in pairings}
    for folder in drafts:
        joined.get(split_of(os.path.relpath(folder.parent, root)), joined["train"]).append(folder)
    for split, folders in joined.items():
        pairings[split], spec = join_drafts(pairings[split], spec, folders)
        more = scan(spec, pairings[split].pairs[len(read[split]) :], "drafts")
        _note_unreadable(spec, more)
        read[split] += more
    findings = _usable(read, skip_bad)
    everything = [finding for own in findings.values() for finding in own]
    excluded = {split: [own.pair.file_name for own in read[split] if own.problems] for split in read}
    warnings = [
        *layout.warnings(drafts),
        *(f"Left out: {own.problems[0]}" for split in read for own in read[split] if own.problems),
    ]

    scored = [*findings.get("val", ()), *findings.get("test", ())]
    copies = {finding.pair.file_name for finding in copies_in_train(findings["train"], scored)}
    excluded["train"] += sorted(copies)
    findings["train"] = [finding for finding in findings["train"] if finding.pair.file_name not in copies]
    holdout = {}
    if "val" not in findings:
        holdout = choose_holdout(findings["train"], val_share, seed, earlier_holdout(out, root, val_share, seed))
        whole = findings["train"]
        hashes = holdout_hashes((finding.pair.name for finding in whole), holdout)
        findings["train"] = [finding for finding in whole if hashes[finding.pair.name] >= holdout["share"]]
        findings["val"] = [finding for finding in whole if hashes[finding.pair.name] < holdout["share"]]
        pairings["val"] = dataclasses.replace(pairings["train"], unused=[], skipped=0)

    image_format = choose_image_format(asked, picture_bands, everything, findings["train"], scale)
    reports = [
        build_split_report(Split(split, pairings[split], found.names, spec, image_format), findings[split])
        for split in ("train", "val", "test")
        if split in findings
    ]
    refuse([problem for report in reports for problem in report.problems])
    reports[0].warnings += warnings
    note_duplicates(reports)

    sizes = [[scale * side for side in finding.size or ()] for finding in findings["train"]]
    if network.fixed_size and crop not in (None, network.fixed_size):
        raise ConfigError(f"{backbone} takes only crops of {network.fixed_size}. Leave out --crop.")
    plan = Plan(
        layout,
        holdout,
        found,
        background_index,
        image_format,
        mask_orientation,
        network,
        head,
        scale,
        choose_schedule(sizes, hardware, network.fixed_size or crop, steps),
        hardware,
        sizes,
        seed,
        excluded,
        {split: [os.path.relpath(folder, root) for folder in own] for split, own in joined.items()},
    )
    examples = draw_examples(spec, image_format, findings["train"])
    sheet = _write(out, config_source(plan.template_values()), examples, overwrite)
    name = "none" if background_index is None else found.names[background_index]
    notes = dict(background=f"{name}, {reason} (--background). Dice scores every other class")
    if copies:
        notes["copies"] = f"left out of train, since val or test has them too: {format_list(sorted(copies))}"
    checkpoint = Path("work_dirs", out.stem, f"iter_{plan.schedule.steps}.pth")
    return InitResult(out, checkpoint, plan.summary(notes), reports, network.frozen_source is not None, sheet)
