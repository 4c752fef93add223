"""Everything that is wrong with a split's files, at once."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from mmseg_vbll.datasets.survey import Finding, Survey
from mmseg_vbll.errors import DataError
from mmseg_vbll.files.images import ValueRange
from mmseg_vbll.files.listing import Pairing
from mmseg_vbll.files.masks import MaskContent, MaskEncoding
from mmseg_vbll.files.palettes import BY_COLOUR, palette_clash, reordering

_SHOWN_FILES = 10


@dataclass(frozen=True)
class Split:
    """The files of 'train', 'val' or 'test', and how they are read. `encoding` is None if no masks are."""

    name: str
    pairing: Pairing
    classes: list[str]
    encoding: MaskEncoding | None
    orientation: str | None = None
    value_range: ValueRange = None
    palette: Sequence[Sequence[int]] = ()

    def labels_of(self, mask: MaskContent) -> list[int]:
        """The label of each of the mask's values. Raises DataError if they cannot be trusted."""
        assert self.encoding is not None
        labels = self.encoding.labels_of(mask)
        if not self.encoding.by_colour and (problem := reordering(mask, labels, self.palette)):
            raise DataError(problem)
        return labels

    @property
    def survey(self) -> Survey:
        return Survey(self.encoding is not None, self.orientation, self.value_range)


@dataclass
class SplitReport:
    """A problem stops a run, and a warning does not.

    Attributes:
        name: the split's.
        images: how many it has.
        skipped: how many other files lie in its folders.
        pixels: each class's share of the masks, as a count, by its name.
        occurrences: in how many masks each class occurs.
        void_pixels: the pixels with no class.
    """

    name: str
    images: int
    skipped: int
    pixels: dict[str, int]
    occurrences: dict[str, int]
    void_pixels: int = 0
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def some_of(things: Iterable[object]) -> str:
    names = list(map(str, things))
    more = f" and {len(names) - _SHOWN_FILES} more" if len(names) > _SHOWN_FILES else ""
    return ", ".join(names[:_SHOWN_FILES]) + more


def refuse(problems: Sequence[str]) -> None:
    if problems:
        count = "1 problem" if len(problems) == 1 else f"{len(problems)} problems"
        raise DataError(f"The data has {count}:" + "".join(f"\n- {problem}" for problem in problems))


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
    if not split.encoding.by_colour and (clash := palette_clash(masks)):
        report.warnings.append(
            f"{clash[0].path} and {clash[1].path} have different palettes, and are read by index. {BY_COLOUR}"
        )


def _judge_classes(split: Split, report: SplitReport) -> None:
    absent = [name for name, count in report.pixels.items() if not count]
    never = (
        f"{some_of(map(repr, absent))} never {'occurs' if len(absent) == 1 else 'occur'} in the {split.name} masks"
    )
    # With masks of 0 and 255, the foreground is ignored and every score is perfect.
    by_custom = report.void_pixels > 0 and split.encoding is not None and not split.encoding.void_is_stated
    suspect = split.name == "train" or (len(split.classes) == 2 and by_custom)
    if absent and len(split.classes) - len(absent) < 2 and suspect and not report.problems:
        report.problems.append(
            f"{never}, which leaves nothing to tell apart. If the masks hold 0 and 255, 255 is read as void: "
            "use FolderSegDataset with mask_values=[0, 255], as `mmseg-vbll init` does."
        )
    elif absent and split.name == "train" and not report.problems:
        report.warnings.append(f"{never}, and will not be learned.")


def build_split_report(split: Split, findings: Sequence[Finding]) -> SplitReport:
    zeros = dict.fromkeys(split.classes, 0)
    report = SplitReport(split.name, len(findings), split.pairing.skipped, zeros, dict(zeros))
    report.problems += [problem for finding in findings for problem in finding.problems]
    if split.value_range and (span := split.value_range[1] - split.value_range[0]):
        flat = [f.pair.image for f in findings if f.deep_range and f.deep_range[1] - f.deep_range[0] < span / 10]
        if flat:
            report.warnings.append(
                f"These images span under a tenth of the value range, and will look flat: {some_of(flat)}."
            )
    if split.encoding is None:
        return report
    masks = [finding.mask for finding in findings if finding.mask is not None]
    _count_labels(split, masks, report)
    _judge_classes(split, report)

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
        report.warnings.append(f"These masks each serve several images of one stem: {some_of(shared)}.")
    if split.pairing.unused:
        report.warnings.append(
            f"These files pair with nothing, and are not used: {some_of(split.pairing.unused)}."
        )
    return report


def check_split(split: Split) -> SplitReport:
    return build_split_report(split, split.survey.of_all(split.pairing.pairs, f"Checking {split.name}"))
