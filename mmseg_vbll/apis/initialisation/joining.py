"""Join sources into one set of splits, in which no image is both trained and scored on."""

import filecmp
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from mmseg.registry import DATASETS

from mmseg_vbll.apis.initialisation.joined_classes import JoinedClasses, join_classes
from mmseg_vbll.apis.initialisation.options import InitOptions
from mmseg_vbll.apis.initialisation.sources import Source
from mmseg_vbll.apis.initialisation.splitting import SPLITS, Part, first_copies, hold_out, scanned_in
from mmseg_vbll.datasets.checks import SplitReport, check_class_counts, note_duplicates, report_files
from mmseg_vbll.datasets.joined import join_parts, relabelled
from mmseg_vbll.datasets.scan import PairStats
from mmseg_vbll.errors import DataError, format_list, refuse
from mmseg_vbll.io.image_format import ImageFormat
from mmseg_vbll.labels import MaskSpec

# A source with fewer whole masks gives none of them to val, if another source can.
_FEWEST_TO_SPLIT = 5


@dataclass(frozen=True)
class JoinedData:
    """The parts of all sources, in their order, with settings for the classes in `metainfo`."""

    metainfo: dict[str, Any]
    parts: list[Part]
    summary: dict[str, str]
    warnings: list[str]

    def scanned(self, *splits: str) -> list[PairStats]:
        return scanned_in(self.parts, *splits)

    def datasets(self) -> dict[str, dict[str, Any]]:
        """Each split's dataset, without its classes and pipeline."""
        settings = {name: [part.settings for part in self.parts if part.split == name] for name in SPLITS}
        return {name: join_parts(parts) for name, parts in settings.items() if parts}

    def check(self, image_format: ImageFormat) -> tuple[list[SplitReport], MaskSpec]:
        """Run the checks that `train` will, and refuse any problem. Also returns the training masks' spec."""
        reports, specs = [], []
        for name, settings in self.datasets().items():
            dataset = DATASETS.build(settings | dict(metainfo=self.metainfo))
            split = replace(dataset.as_split(name), masks=dataset.load_mask.spec, image_format=image_format)
            if name == "val" and "holdout" in settings:
                split = replace(split, pairing=replace(split.pairing, unused=[], skipped=0))
            reports.append(replace(report_files(split, self.scanned(name)), images=len(dataset)))
            check_class_counts([split], reports[-1:])
            specs.append(dataset.load_mask.spec)
        refuse([problem for report in reports for problem in report.problems])
        note_duplicates(reports)
        reports[0].warnings += self.warnings
        return reports, specs[0]


def _hold_out(sources: Sequence[Source], options: InitOptions, exact: bool, fixed: bool) -> None:
    """Give `val` a share of each source of whole masks that has no such split. A model keeps its own val."""

    def split(source: Source) -> None:
        # An image that a model or an earlier whole mask has is in a split already.
        earlier = sources[: sources.index(source)]
        placed = [stats for other in earlier for stats in other.whole(*SPLITS)]
        placed += scanned_in(earlier[0].parts, *SPLITS) if fixed and earlier else []
        digests = {stats.digest for stats in placed}
        unsuited = source.partial | {stats.pair for stats in source.parts[0].scanned if stats.digest in digests}
        source.parts.insert(1, hold_out(source.parts[0], unsuited, options, exact))

    def has_whole_val() -> bool:
        return any(source.whole("val") for source in sources)

    unsplit = [source for source in sources[fixed:] if not scanned_in(source.parts, "val")]
    large = [source for source in unsplit if len(source.whole("train")) >= _FEWEST_TO_SPLIT]
    for source in [] if fixed and has_whole_val() else large:
        # Drafts were chosen for being hard, and lean towards the model that began them.
        if not source.are_drafts:
            split(source)
    small = [source for source in unsplit if len(source.whole("train")) > 1]
    if small and not has_whole_val():
        split(max(small, key=lambda source: len(source.whole("train"))))
    if not any(scanned_in(source.parts, "val") for source in sources):
        split(max(sources, key=lambda source: len(source.parts[0].scanned)))


def _settle_copies(sources: Sequence[Source], stated: Sequence[set[str]], fixed: bool) -> list[str]:
    """Give the copies that several sources have of an image one split. Returns the names of those left out.

    A model's own data decides, then a `stated` val or test split, then the first whole mask. A held-out image's
    very file goes with it, as a correction. Other copies of it are left out. A model with no whole mask in val
    does not decide for the images on which it has only strokes, since `teach` leaves some on nearly every image.
    """
    has_whole_val = bool(sources[0].whole("val"))

    def precedence(member: tuple[int, Part, PairStats]) -> tuple[object, ...]:
        at, part, stats = member
        held = -SPLITS.index(part.split)
        if fixed and at == 0 and (has_whole_val or held or stats.pair not in sources[0].partial):
            return 0, held
        return (1, held) if part.split in stated[at] else (2, stats.pair in sources[at].partial, at, held)

    members = [(at, part, stats) for at, own in enumerate(sources) for part in own.parts for stats in part.scanned]
    groups, moves = defaultdict(list), defaultdict(list)
    for member, first in zip(members, first_copies([stats for *_, stats in members]), strict=True):
        groups[first].append(member)
    for group in groups.values():
        decider, chosen, _ = min(group, key=precedence)
        split = chosen.split
        settled = [stats.pair.image for _, part, stats in group if part.split == split]
        for at, part, stats in group:
            if at != decider and part.split != split:
                goes = split == "train" or any(filecmp.cmp(stats.pair.image, other, False) for other in settled)
                moves[at, id(part), split if goes else None].append((part, stats))
    left_out = []
    for (at, _, target), moved in moves.items():
        part, scanned = moved[0][0], [stats for _, stats in moved]
        if target:
            sources[at].parts.append(part.give_up(scanned, target))
        else:
            part.exclude(scanned)
            left_out += [str(stats.pair.image) for stats in scanned]
    return left_out


def _describe(source: Source, labels: Sequence[int | None], joined: JoinedClasses) -> str:
    counts = (f"{count} {name}" for name in SPLITS if (count := len(scanned_in(source.parts, name))))
    became = ["void" if label is None else joined.names[label] for label in labels]
    names = (own if own == new else f"{own} (as {new})" for own, new in zip(source.names, became, strict=True))
    kind = source.summary.get("format", "masks").replace("Where shapes overlap, the smaller is on top, and t", "T")
    return f"{source.path}: {', '.join(counts)}; {', '.join(names)}; {kind}"


def _unlisted_warnings(sources: Sequence[Source], joined: JoinedClasses) -> list[str]:
    warnings = []
    for source, labels in zip(sources, joined.labels, strict=True):
        unlisted = [name for label, name in enumerate(joined.names) if label not in labels]
        if unlisted and joined.background is not None and joined.background in labels and source.whole(*SPLITS):
            warnings.append(
                f"{source.path} does not list {format_list(unlisted)}, which its background may hold. `fit` on a "
                "frozen backbone leaves out the background that looks like that, but `train` and `test` do not."
            )
    return warnings


def join_sources(sources: Sequence[Source], options: InitOptions, exact: bool, fixed: bool = False) -> JoinedData:
    """Match the sources' classes and settle their splits. This changes their parts.

    Args:
        sources: later ones correct earlier ones.
        options: for --background and the share to hold out.
        exact: as in `hold_out`.
        fixed: the first source is a model's data, whose classes and splits stay.
    """
    stated = [{part.split for part in source.parts} - {"train"} for source in sources]
    first, warnings = sources[0], [warning for source in sources for warning in source.warnings]
    if len(sources) == 1:
        if "val" not in stated[0]:
            first.parts.insert(1, hold_out(first.parts[0], first.partial, options, exact))
            holdout = first.parts[0].settings["holdout"]
            if "val" in first.summary and (holdout.get("copies") or "cut_at" in holdout):
                first.summary["val"] += ". Copies of an image stay together"
        metainfo = dict(classes=first.names, palette=first.palette, background=first.background)
        return JoinedData(metainfo, first.parts, first.summary, warnings)

    joined = join_classes(sources, options.background, fixed)
    _hold_out(sources, options, exact, fixed)
    left_out = _settle_copies(sources, stated, fixed)
    summary, parts = {}, []
    for number, (source, labels) in enumerate(zip(sources, joined.labels, strict=True), 1):
        summary[f"data {number}"] = _describe(source, labels, joined)
        for part in (part for part in source.parts if part.scanned):
            parts.append(replace(part, settings=relabelled(part.settings, source.names, labels, joined.names)))
    if not (scanned_in(parts, "train") and (fixed or scanned_in(parts, "val"))):
        raise DataError("The sources share so many images that train or val is left with none. Add other images.")
    background = "none" if joined.background is None else joined.names[joined.background]
    summary["classes"] = f"{', '.join(joined.names)}, joined by name. On one image, later labels win"
    summary["background"] = f"{background} (--background). Dice scores every other class"
    if left_out:
        warnings.append(f"These are copies of held-out images, and are left out: {format_list(left_out)}.")
    metainfo = dict(classes=joined.names, palette=joined.palette, background=joined.background)
    return JoinedData(metainfo, parts, summary, warnings + _unlisted_warnings(sources, joined))
