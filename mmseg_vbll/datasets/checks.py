"""Turn what was read from a split's files into class frequencies, problems and warnings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mmseg_vbll.datasets.scan import PairStats
from mmseg_vbll.errors import DataError, format_list
from mmseg_vbll.io.duplicates import find_duplicates
from mmseg_vbll.io.image_format import ImageFormat
from mmseg_vbll.io.listing import Pairing
from mmseg_vbll.labels import MaskEncoding, MaskSpec
from mmseg_vbll.labels.checks import hidden_foreground, palette_problems, second_masks, shared_masks


@dataclass(frozen=True)
class Split:
    """The files of one dataset of 'train', 'val' or 'test', and how they are read.

    `masks` is None if none are read. `stock_class` is the dataset's class name, if mmseg's loaders read it.
    """

    name: str
    pairing: Pairing
    classes: list[str]
    masks: MaskSpec | None
    image_format: ImageFormat = field(default_factory=ImageFormat)
    stock_class: str | None = None
    warnings: Sequence[str] = ()

    @property
    def encoding(self) -> MaskEncoding | None:
        return self.masks.encoding if self.masks else None


@dataclass
class SplitReport:
    """The result of checking one dataset. Problems stop a run, and warnings do not.

    Attributes:
        name: 'train', 'val' or 'test'.
        images: the number of images.
        skipped: the number of other files in its folders.
        pixels: the number of pixels of each class, by name.
        occurrences: the number of masks in which each class occurs.
        void_pixels: the number of pixels with no class.
        thumbnails: what `note_duplicates` compares, by image.
    """

    name: str
    images: int
    skipped: int
    pixels: dict[str, int]
    occurrences: dict[str, int]
    void_pixels: int = 0
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    thumbnails: dict[Path, np.ndarray] = field(default_factory=dict, repr=False, compare=False)


def _report_labels(spec: MaskSpec, scanned: Sequence[PairStats], report: SplitReport) -> None:
    """Add the masks' pixels to the report's counts, and note the masks that are unreadable or blank."""
    blank = []
    for stats in scanned:
        try:
            counts = stats.count_labels(spec)
        except DataError as error:
            report.problems.append(str(error))
            continue
        known = [label for label in counts if label < len(spec.classes) and label != spec.encoding.ignore_index]
        for label in known:
            report.pixels[spec.classes[label]] += counts[label]
            report.occurrences[spec.classes[label]] += 1
        report.void_pixels += counts.total() - sum(counts[label] for label in known)
        if not known:
            blank.append(stats.pair.masks[0])
    if blank:
        report.warnings.append(f"These masks have no labelled pixel, and add nothing: {format_list(blank)}.")


def _stock_problems(kind: str, encoding: MaskEncoding, scanned: Sequence[PairStats]) -> Iterator[str]:
    """Yield what LoadAnnotations would misread, in a dataset of that `kind`."""
    masks, void = [stats.mask for stats in scanned if stats.mask], encoding.ignore_index
    if coloured := [mask.path for mask in masks if mask.channels > 1]:
        yield f"{kind} cannot read masks with channels: {format_list(coloured)}. Use FolderSegDataset."
    with_no_data = [
        mask.path
        for mask in masks
        if any(encoding.labels.get(value) != void for value in mask.hidden)
        or mask.no_data in mask.counts.keys() - encoding.labels.keys()
    ]
    if with_no_data:
        yield (
            f"{kind} would learn from, and score, pixels with no data: {format_list(with_no_data)}. "
            "Use FolderSegDataset, which makes them void."
        )


def check_class_counts(parts: Sequence[Split], reports: Sequence[SplitReport]) -> None:
    """Look for classes that occur in none of a split's datasets, and note them in the first report."""
    encodings = [split.encoding for split in parts if split.encoding is not None]
    if not parts or len(encodings) < len(parts) or any(report.problems for report in reports):
        return
    name, classes = parts[0].name, parts[0].classes
    absent = [label for label in classes if not any(report.pixels.get(label) for report in reports)]
    verb = "occurs" if len(absent) == 1 else "occur"
    never = f"{format_list(map(repr, absent))} never {verb} in the {name} masks"
    # With masks of 0 and 255, the foreground is ignored and every score is perfect.
    implicit_void = any(r.void_pixels and not e.void_is_stated for r, e in zip(reports, encodings, strict=True))
    if absent and len(classes) - len(absent) < 2 and (name == "train" or (len(classes) == 2 and implicit_void)):
        reports[0].problems.append(
            f"{never}, so fewer than two classes are left. If the masks hold 0 and 255, 255 is read as void: "
            "use FolderSegDataset with mask_values=[0, 255], as `mmseg-vbll init` does."
        )
    elif absent and name == "train":
        reports[0].warnings.append(f"{never}, and will not be learned.")


def report_files(split: Split, scanned: Sequence[PairStats]) -> SplitReport:
    """Count the classes of one dataset, and list what is wrong with its files."""
    zeros = dict.fromkeys(split.classes, 0)
    report = SplitReport(split.name, len(scanned), split.pairing.skipped, zeros, dict(zeros))
    report.warnings += split.warnings
    report.thumbnails = {stats.pair.image: stats.thumbnail for stats in scanned if stats.thumbnail is not None}
    report.problems += [problem for stats in scanned for problem in stats.problems]
    summaries = {stats.pair.image: stats.bands for stats in scanned if stats.bands}
    if len(summaries) >= 3 and all(split.image_format.is_faint(bands.detail) for bands in summaries.values()):
        report.problems.append(split.image_format.faint_problem(format_list(summaries)))
    if (spec := split.masks) is None:
        return report
    _report_labels(spec, [stats for stats in scanned if stats.mask], report)
    # Drafts have a spec of their own.
    by_value = [stats.mask for stats in scanned if stats.mask and spec.for_file(stats.pair.masks[0]) is spec]
    if not spec.encoding.by_colour:
        report.problems += palette_problems(mask for mask in by_value if not spec.encoding.is_prediction(mask))
    if split.stock_class:
        report.problems += _stock_problems(split.stock_class, spec.encoding, scanned)
    elif len(spec.classes) == 2 and all(report.pixels.values()) and not spec.encoding.void_is_stated:
        report.problems += hidden_foreground(by_value, spec.encoding, 2)
    report.problems += shared_masks(split.pairing.pairs)
    report.problems += second_masks(split.pairing.pairs, split.pairing.unused)
    if split.pairing.unused:
        report.warnings.append(
            f"These files match no image or mask, and are not used: {format_list(split.pairing.unused)}."
        )
    return report


def note_duplicates(reports: Sequence[SplitReport]) -> None:
    """Warn, in each report that is not of 'train', of its images that are also trained on."""
    trained = {image: small for r in reports if r.name == "train" for image, small in r.thumbnails.items()}
    for report in reports:
        if report.name != "train" and (copies := find_duplicates(report.thumbnails, trained)):
            listed = format_list(f"{image} (like {other})" for image, other in copies)
            report.warnings.append(
                f"{len(copies):,} of the {report.name} images are also in train, or nearly, which inflates the "
                f"scores and shrinks the epistemic map: {listed}. `mmseg-vbll init` keeps copies in one split."
            )
