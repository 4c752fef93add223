"""Turn what was read from a split's files into class frequencies, problems and warnings."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mmseg_vbll.datasets.duplicates import find_duplicates
from mmseg_vbll.datasets.survey import Finding, Survey
from mmseg_vbll.errors import DataError
from mmseg_vbll.files.image_format import ImageFormat
from mmseg_vbll.files.listing import Pairing
from mmseg_vbll.files.masks import MaskContent, MaskEncoding
from mmseg_vbll.files.palettes import BY_COLOUR, palette_clash, reordering

_SHOWN_FILES = 10
_SHOWN_PROBLEMS = 3


@dataclass(frozen=True)
class Split:
    """The files of one dataset of 'train', 'val' or 'test', and how they are read.

    `encoding` is None if no masks are read. `stock_class` is the dataset's class name, if mmseg's loaders read it.
    """

    name: str
    pairing: Pairing
    classes: list[str]
    encoding: MaskEncoding | None
    orientation: str | None = None
    image_format: ImageFormat = field(default_factory=ImageFormat)
    palette: Sequence[Sequence[int]] = ()
    stock_class: str | None = None
    warnings: Sequence[str] = ()

    def labels_of(self, mask: MaskContent) -> list[int]:
        """Return the label of each of the mask's values. Raises DataError if one is unknown or ambiguous."""
        assert self.encoding is not None
        labels = self.encoding.labels_of(mask)
        if not self.encoding.by_colour and (problem := reordering(mask, labels, self.palette)):
            raise DataError(problem)
        return labels

    @property
    def survey(self) -> Survey:
        edges = self.encoding is not None and self.encoding.soft_edges
        return Survey(self.encoding is not None, self.orientation, self.image_format, edges=edges)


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


def some_of(things: Iterable[object]) -> str:
    """Join the first ten with commas, and count the rest."""
    names = list(map(str, things))
    more = f" and {len(names) - _SHOWN_FILES} more" if len(names) > _SHOWN_FILES else ""
    return ", ".join(names[:_SHOWN_FILES]) + more


def summarise(problems: Sequence[str]) -> list[str]:
    """Keep the first few problems that end in the same advice, and count the rest."""
    kinds = defaultdict(list)
    for problem in problems:
        kinds[re.split(r"\. (?=[A-Z])", problem)[-1]].append(problem)
    lines = []
    for alike in kinds.values():
        more = len(alike) - _SHOWN_PROBLEMS
        lines += alike if more < 2 else [*alike[:_SHOWN_PROBLEMS], f"… and {more:,} more of this kind."]
    return lines


def refuse(problems: Sequence[str], advice: str = "") -> None:
    """Raise one DataError that lists the problems, if there are any."""
    if problems:
        count = "1 problem" if len(problems) == 1 else f"{len(problems)} problems"
        lines = [f"The data has {count}:", *(f"- {text}" for text in summarise(problems)), advice]
        raise DataError("\n".join(lines).strip())


def _count_labels(split: Split, masks: Sequence[MaskContent], report: SplitReport) -> None:
    assert split.encoding is not None
    blank = []
    for mask in masks:
        try:
            labels = split.labels_of(mask)
        except DataError as error:
            report.problems.append(str(error))
            continue
        counts: Counter[int] = Counter()
        for label, count in zip(labels, mask.counts.values(), strict=True):
            counts[label] += count
        known = [label for label in counts if label < len(split.classes) and label != split.encoding.ignore_index]
        for label in known:
            report.pixels[split.classes[label]] += counts[label]
            report.occurrences[split.classes[label]] += 1
        report.void_pixels += counts.total() - sum(counts[label] for label in known)
        blank += [] if known else [mask.path]
    if blank:
        report.warnings.append(f"These masks have no labelled pixel, and add nothing: {some_of(blank)}.")
    drawn = [mask for mask in masks if not split.encoding.is_prediction(mask)]
    if not split.encoding.by_colour and (clash := palette_clash(drawn)):
        report.warnings.append(
            f"{clash[0].path} and {clash[1].path} have different palettes, and are read by index. {BY_COLOUR}"
        )


def check_class_counts(parts: Sequence[Split], reports: Sequence[SplitReport]) -> None:
    """Look for classes that occur in none of a split's datasets, and note them in the first report."""
    encodings = [split.encoding for split in parts if split.encoding is not None]
    if not parts or len(encodings) < len(parts) or any(report.problems for report in reports):
        return
    name, classes = parts[0].name, parts[0].classes
    absent = [label for label in classes if not any(report.pixels.get(label) for report in reports)]
    never = f"{some_of(map(repr, absent))} never {'occurs' if len(absent) == 1 else 'occur'} in the {name} masks"
    # With masks of 0 and 255, the foreground is ignored and every score is perfect.
    implicit_void = any(r.void_pixels and not e.void_is_stated for r, e in zip(reports, encodings, strict=True))
    if absent and len(classes) - len(absent) < 2 and (name == "train" or (len(classes) == 2 and implicit_void)):
        reports[0].problems.append(
            f"{never}, so fewer than two classes are left. If the masks hold 0 and 255, 255 is read as void: "
            "use FolderSegDataset with mask_values=[0, 255], as `mmseg-vbll init` does."
        )
    elif absent and name == "train":
        reports[0].warnings.append(f"{never}, and will not be learned.")


def report_files(split: Split, findings: Sequence[Finding]) -> SplitReport:
    """Count the classes of one dataset, and list what is wrong with its files."""
    zeros = dict.fromkeys(split.classes, 0)
    report = SplitReport(split.name, len(findings), split.pairing.skipped, zeros, dict(zeros))
    report.warnings += split.warnings
    report.thumbnails = {found.pair.image: found.thumbnail for found in findings if found.thumbnail is not None}
    report.problems += [problem for finding in findings for problem in finding.problems]
    summaries = {finding.pair.image: finding.bands for finding in findings if finding.bands}
    if flat := [image for image, bands in summaries.items() if bands.looks_flat(split.image_format)]:
        report.warnings.append(
            f"These images span under a tenth of the value range, and will look flat: {some_of(flat)}."
        )
    if split.stock_class and (holed := [image for image, bands in summaries.items() if bands.missing]):
        report.warnings.append(
            f"{split.stock_class} takes the labels of pixels with no data, in {some_of(holed)}. "
            "FolderSegDataset makes them void."
        )
    if split.encoding is None:
        return report
    masks = [finding.mask for finding in findings if finding.mask is not None]
    _count_labels(split, masks, report)
    if split.stock_class and (coloured := [mask.path for mask in masks if mask.channels > 1]):
        report.problems.append(
            f"{split.stock_class} cannot read masks with channels: {some_of(coloured)}. Use FolderSegDataset."
        )

    rotated = [finding.pair.image for finding in findings if finding.rotated and finding.mask is not None]
    if rotated:
        report.warnings.append(
            f"These photos have an EXIF rotation: {some_of(rotated)}. Their masks are taken to lie "
            + (
                "as the pixels are stored"
                if split.orientation == "stored"
                else "upright, as a viewer shows the photo"
            )
            + ". FolderSegDataset's `mask_orientation` says which: 'upright' or 'stored'."
        )
    if shared := [path for path, count in Counter(mask.path for mask in masks).items() if count > 1]:
        report.warnings.append(f"These masks each belong to several images with the same name: {some_of(shared)}.")
    if split.pairing.unused:
        report.warnings.append(
            f"These files match no image or mask, and are not used: {some_of(split.pairing.unused)}."
        )
    return report


def note_duplicates(reports: Sequence[SplitReport]) -> None:
    """Warn, in each report that is not of 'train', of its images that are also trained on."""
    trained = {image: small for r in reports if r.name == "train" for image, small in r.thumbnails.items()}
    for report in reports:
        if report.name != "train" and (found := find_duplicates(report.thumbnails, trained)):
            report.warnings.append(
                f"{len(found):,} of the {report.name} images are also in train, or nearly, which inflates the "
                f"scores: {some_of(f'{own} (like {other})' for own, other in found)}."
            )


def build_split_report(split: Split, findings: Sequence[Finding]) -> SplitReport:
    """Report on a split that consists of one dataset."""
    report = report_files(split, findings)
    check_class_counts([split], [report])
    return report
