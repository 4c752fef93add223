"""Write a config for a folder of images and masks, or for a labelling tool's export."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from mmseg.datasets import PascalVOCDataset

from mmseg_vbll.apis.initialisation.backbones import choose_backbone
from mmseg_vbll.apis.initialisation.bands import choose_image_format
from mmseg_vbll.apis.initialisation.classes import (
    Classes,
    check_not_shifted,
    class_file_of,
    find_classes,
    parse_classes,
    parse_void,
)
from mmseg_vbll.apis.initialisation.examples import write_contact_sheet
from mmseg_vbll.apis.initialisation.exports import ExportClasses, ExportLayout, export_classes, find_data
from mmseg_vbll.apis.initialisation.layout import Layout
from mmseg_vbll.apis.initialisation.plan import Plan
from mmseg_vbll.apis.initialisation.schedule import choose_schedule
from mmseg_vbll.apis.initialisation.source import config_source
from mmseg_vbll.datasets import CityscapesLabelIdsDataset
from mmseg_vbll.datasets.checks import Split, SplitReport, build_split_report, note_duplicates, refuse
from mmseg_vbll.datasets.folder import hash_to_unit_interval
from mmseg_vbll.datasets.survey import Finding, Survey
from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.files.atomic import write_text
from mmseg_vbll.files.image_format import ImageFormat
from mmseg_vbll.files.listing import CONTACT_SHEET
from mmseg_vbll.files.masks import ORIENTATIONS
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


def _holdout_threshold(findings: Sequence[Finding], share: float, seed: int) -> float:
    """Return a number with few digits, such that `share` of these images have a name hash below it."""
    hashes = sorted({hash_to_unit_interval(finding.pair.name, seed) for finding in findings})
    if len(hashes) < 2:
        raise DataError(f"{findings[0].pair.image} cannot serve for both training and validation. Add images.")
    count = min(max(round(share * len(hashes)), 1), len(hashes) - 1)
    low, high = hashes[count - 1 : count + 1]
    options = [share, *(round((low + high) / 2, digits) for digits in range(1, 17))]
    return next(option for option in options if low < option < high)


def _check_options(out: Path, overwrite: bool, choices: dict[str, tuple], limits: dict[str, tuple]) -> None:
    if out.suffix != ".py" or "." in out.stem:
        raise ConfigError(f"mmengine cannot read a config named {out.name}. End it in .py, with no other dot.")
    if out.exists() and not overwrite:
        raise DataError(f"{out} exists. Choose another name, or add --overwrite.")
    for flag, (value, allowed) in choices.items():
        if value is not None and value not in allowed:
            raise ConfigError(f"{flag} {value} is unknown. Choose from {', '.join(allowed)}.")
    for flag, (value, above, below) in limits.items():
        if value is not None and not above < value < below:
            raise ConfigError(f"{flag} {value} is out of range. Choose a value above {above} and under {below}.")


def _drop_unlabelled_test(layout: Layout) -> Layout:
    """Cityscapes and many contests publish test images without their labels."""
    blank = "test" in layout.splits and not any(pair.masks for pair in layout.pairing("test").pairs)
    if blank or layout.mask_ending.startswith("_gtFine"):
        return dataclasses.replace(layout, splits={k: v for k, v in layout.splits.items() if k != "test"})
    return layout


def _cityscapes() -> Classes:
    about, settings = CityscapesLabelIdsDataset.METAINFO, CityscapesLabelIdsDataset.SETTINGS
    values, void = settings["mask_values"], settings["void_values"]
    return Classes(list(about["classes"]), values, void, about["palette"], remark="The names are Cityscapes'.")


def _mask_classes(
    layout: Layout | ExportLayout,
    findings: Sequence[Finding],
    given: Sequence[str] | None,
    void: Sequence[object] | None,
) -> tuple[Classes, list[str]]:
    """The classes of masks that are read by value, and any warnings."""
    named, void_values = None if given is None else parse_classes(given), parse_void(void)
    masks, is_plain = [finding.mask for finding in findings if finding.mask], isinstance(layout, Layout)
    if isinstance(layout, Layout) and layout.mask_ending == "_gtFine_labelIds" and given is void is None:
        return _cityscapes(), []
    like_camvid = isinstance(layout, Layout) and layout.splits["train"].masks.name == "trainannot"
    found = find_classes(masks, named, void_values, str(layout.root), like_camvid)
    if not is_plain and named is None and (found.values, found.void) == (list(range(21)), [255]):
        names = list(PascalVOCDataset.METAINFO["classes"])
        return dataclasses.replace(found, names=names, remark="The names are PASCAL VOC's."), []
    file = class_file_of(given)
    return found, check_not_shifted(found, masks, file) if file and None in (named or {}).values() else []


def _usable(findings: dict[str, list[Finding]], skip_bad: bool) -> dict[str, list[Finding]]:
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
    val_share: float = 0.2,
    seed: int = 0,
    scale: float = 1.0,
    crop: int | None = None,
    steps: int | None = None,
    hardware: str | None = None,
    overwrite: bool = False,
    skip_bad: bool = False,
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
    layout = find_data(Path(data), images, masks, mask_suffix)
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

    survey = Survey(True, mask_orientation, asked, scaled=value_range is not None, edges=found is None)
    pairings = {split: layout.pairing(split) for split in layout.splits}
    refuse([f"The {split} split of {data} has no images." for split in pairings if not pairings[split].pairs])
    read = {split: survey.of_all(pairing.pairs, f"Reading {split}") for split, pairing in pairings.items()}
    everything = [finding for own in _usable(read, True).values() for finding in own]
    warnings = list(layout.warnings())
    if found is None:
        found, doubts = _mask_classes(layout, everything, classes, void)
        warnings += doubts
    template = Split(
        "train", pairings["train"], found.names, found.encoding(), mask_orientation, asked, found.palette
    )
    for finding in everything:
        try:
            assert finding.mask is not None
            template.labels_of(finding.mask)
        except DataError as error:
            finding.problems.append(str(error))
    findings = _usable(read, skip_bad)
    excluded = {split: [own.pair.file_name for own in read[split] if own.problems] for split in read}
    warnings += [f"Left out: {own.problems[0]}" for split in read for own in read[split] if own.problems]
    everything = [finding for finding in everything if not finding.problems]

    share = None if "val" in findings else _holdout_threshold(findings["train"], val_share, seed)
    if share is not None:
        whole = findings["train"]
        findings["train"] = [
            finding for finding in whole if hash_to_unit_interval(finding.pair.name, seed) >= share
        ]
        findings["val"] = [finding for finding in whole if hash_to_unit_interval(finding.pair.name, seed) < share]
        pairings["val"] = dataclasses.replace(pairings["train"], unused=[], skipped=0)

    image_format = choose_image_format(asked, picture_bands, everything, findings["train"], scale)
    template = dataclasses.replace(template, image_format=image_format)
    reports = [
        build_split_report(dataclasses.replace(template, name=split, pairing=pairings[split]), findings[split])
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
        share,
        found,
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
    )
    sheet = out.with_name(out.stem + CONTACT_SHEET)
    write_contact_sheet(sheet, template, findings["train"])
    write_text(out, config_source(plan.template_values()))
    checkpoint = Path("work_dirs", out.stem, f"iter_{plan.schedule.steps}.pth")
    return InitResult(out, checkpoint, plan.summary(), reports, network.frozen_source is not None, sheet)
