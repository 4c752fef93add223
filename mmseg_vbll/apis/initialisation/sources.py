"""Read one source of labels: a folder of masks, an export, drafts, answers, or the data of a config."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from mmengine import Config
from mmseg.registry import DATASETS

from mmseg_vbll.apis.initialisation.background import choose_background
from mmseg_vbll.apis.initialisation.classes import MaskClasses
from mmseg_vbll.apis.initialisation.exports import Classes, ExportLayout, Layout, find_data
from mmseg_vbll.apis.initialisation.options import InitOptions
from mmseg_vbll.apis.initialisation.reading import Splits, add_drafts, read_classes, scan, usable
from mmseg_vbll.apis.initialisation.splitting import SPLITS, Part, drop_copies, scanned_in
from mmseg_vbll.datasets.joined import join_parts, parts_of
from mmseg_vbll.datasets.scan import PairStats
from mmseg_vbll.datasets.settings import split_dataset
from mmseg_vbll.errors import ConfigError, DataError, format_list, refuse
from mmseg_vbll.inference.loading import read_config
from mmseg_vbll.inference.model_folder import written_by
from mmseg_vbll.io.annotations import AnnotationSet, DraftList, find_annotations
from mmseg_vbll.io.annotations.answers import ANSWERS_FILE
from mmseg_vbll.io.annotations.class_names import match_names, name_key
from mmseg_vbll.io.listing import Pair
from mmseg_vbll.io.mask_values import as_value, parse_value
from mmseg_vbll.labels import MaskSpec
from mmseg_vbll.labels.checks import MOSTLY_LABELLED, is_retraced, is_sparse


@dataclass(eq=False)
class Source:
    """Labelled images with their own classes.

    Attributes:
        background: its index in `names`, if there is one.
        parts: 'train' first.
        partial: the pairs whose labels are only points, strokes or patches.
        encodings: the classes of its masks that are read by value.
        are_drafts: whether a model chose the images and began their labels.
        has_whole_lines: whether its lines are whole things, with background around them.
        summary: a sentence for each choice, by subject.
    """

    path: Path
    names: list[str]
    palette: list[list[int]]
    background: int | None
    parts: list[Part] = field(default_factory=list)
    partial: set[Pair] = field(default_factory=set)
    encodings: list[MaskClasses] = field(default_factory=list)
    are_drafts: bool = False
    has_whole_lines: bool = False
    summary: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def whole(self, *splits: str) -> list[PairStats]:
        """The images of these splits that have whole masks."""
        return [stats for stats in scanned_in(self.parts, *splits) if stats.pair not in self.partial]


def as_paths(given: str | Path | Iterable[str | Path], what: str) -> list[Path]:
    paths = [Path(path) for path in ([given] if isinstance(given, str | os.PathLike) else given)]
    if not paths:
        raise ConfigError(f"{what} is empty. Give at least one folder or export.")
    if len({path.resolve() for path in paths}) < len(paths):
        raise ConfigError(f"{what} names one source twice: {format_list(paths)}. Give each once.")
    return paths


def _partial(scanned: Sequence[PairStats], spec: MaskSpec) -> set[Pair]:
    void = spec.encoding.ignore_index
    counts = ((stats, stats.count_labels(spec)) for stats in scanned)
    # Only masks with much void are read again.
    doubtful = (stats for stats, count in counts if count[void] > (1 - MOSTLY_LABELLED) * count.total())
    masks = ((stats.pair, stats.read_labels(spec)) for stats in doubtful)
    return {pair for pair, mask in masks if is_sparse(mask, void) or (mask == void).all()}


def _untouched(annotations: AnnotationSet, scanned: Sequence[PairStats], spec: MaskSpec) -> list[PairStats]:
    """The drafts whose labels are still the model's."""
    if not (drafts := DraftList.read(annotations.root)):
        return []
    names = {mask: annotations.stated_name(pair) for pair in annotations.pairs for mask in pair.masks}
    labels = match_names(list(drafts.classes), [{name: at for at, name in enumerate(spec.export_names)}], "")
    table = np.full(256, spec.encoding.ignore_index, np.uint8)
    table[: len(drafts.classes)] = [labels.get(name, table[-1]) for name in drafts.classes]

    def is_untouched(stats: PairStats) -> bool:
        drafted, now = drafts.drafted_labels(names[stats.pair.masks[0]]), stats.read_labels(spec)
        if drafted is None or drafted.shape != now.shape:
            return False
        drafted = table[drafted]
        known = drafted != spec.encoding.ignore_index
        if annotations.format == "png":
            return np.array_equal(drafted[known], now[known])
        return is_retraced(drafted, now, known, spec.background)

    return list(filter(is_untouched, scanned))


def _leave_out_untouched(source: Source, annotations: AnnotationSet, spec: MaskSpec) -> None:
    train = source.parts[0]
    untouched = _untouched(annotations, train.scanned, spec)
    advice = "Correct them. If they are right, add --confirm."
    if len(untouched) == len(train.scanned):
        raise DataError(f"The drafts in {source.path} are unchanged, so they hold only predictions. {advice}")
    if untouched:
        train.exclude(untouched)
        names = format_list(stats.pair.name for stats in untouched)
        source.warnings.append(f"These drafts in {source.path} are unchanged, and left out: {names}. {advice}")


def _find_among_several(options: InitOptions) -> tuple[Layout, list[Path], InitOptions]:
    """Also returns those of the flags that suit this source."""
    try:
        layout, drafts = find_data(options)
    except DataError:
        layout, drafts = find_data(replace(options, images=None, masks=None, mask_suffix=None))
    void = list(map(str, options.void or ()))
    if isinstance(layout, ExportLayout) and (names := layout.annotations.classes):
        named = [text for text in void if name_key(text) in map(name_key, names)]
        return layout, drafts, replace(options, classes=None, void=named)
    values = [text for text in void if text.lower() == "none" or parse_value(text) is not None]
    return layout, drafts, replace(options, void=values or None)


def _settings(layout: Layout, classes: Classes, splits: Splits, name: str, options: InitOptions) -> dict[str, Any]:
    """The dataset of one split, without its classes and pipeline."""
    settings = layout.settings()
    # Drafts are joined by these names, so that `classes` can still be renamed.
    if any(split.drafts for split in splits.values()):
        settings["export_names"] = classes.names
    settings |= classes.settings()
    # Indices are the default, except for an export, whose dataset would go by names.
    if settings.get("mask_values") == list(range(len(classes.names))) and not isinstance(layout, ExportLayout):
        del settings["mask_values"]
    if options.mask_orientation:
        settings["mask_orientation"] = options.mask_orientation
    drafts = dict(drafts=list(splits[name].drafts)) if splits[name].drafts else {}
    return settings | layout.split_settings(name) | drafts


def _background(
    classes: Classes, scanned: Sequence[PairStats], options: InitOptions, earlier: Sequence[Source], alone: bool
) -> tuple[Classes, int | None, str]:
    for source in earlier:
        if isinstance(classes, MaskClasses) and (classes.names, classes.values) in (
            (known.names, known.values) for known in source.encodings
        ):
            name = None if source.background is None else source.names[source.background]
            return classes, classes.names.index(name) if name in classes.names else None, f"as in {source.path}"
    # Among several sources, --background may name another's class.
    if not alone and name_key(options.background or "") not in map(name_key, classes.names):
        options = replace(options, background=None)
    return choose_background(classes, scanned, options)


def read_source(options: InitOptions, earlier: Sequence[Source], alone: bool) -> Source:
    """Read `options.data`. Masks with the values of an `earlier` source's are taken to mean the same."""
    if options.data.suffix == ".py":
        return source_of_config(read_config(options.data), options)
    layout, drafts, options = (*find_data(options), options) if alone else _find_among_several(options)
    annotations = layout.annotations if isinstance(layout, ExportLayout) else None
    if isinstance(layout, ExportLayout) and layout.annotations.has_shapes:
        may_be_whole = not earlier or any(source.has_whole_lines for source in earlier)
        layout = replace(layout, undrawn=options.undrawn or layout.annotations.likely_undrawn(may_be_whole))
        layout.annotations.set_undrawn(layout.undrawn)
    known = [classes for source in earlier for classes in source.encodings]
    classes, splits = read_classes(layout, drafts, options, known, alone)
    classes, background, reason = _background(classes, usable(splits, options.skip_bad), options, earlier, alone)
    spec = replace(classes.spec(options.mask_orientation), background=background)
    spec = add_drafts(splits, drafts, layout.root, spec, options)

    source = Source(options.data, classes.names, classes.palette, background, warnings=layout.warnings(drafts))
    source.partial = _partial(usable(splits, options.skip_bad), spec)
    source.encodings = [classes] if isinstance(classes, MaskClasses) else []
    for name in sorted(splits, key=SPLITS.index):
        source.parts.append(Part(name, _settings(layout, classes, splits, name, options), splits[name].scanned))
        source.parts[-1].exclude(bad := [stats for stats in splits[name].scanned if stats.problems])
        source.warnings += [f"Left out: {stats.problems[0]}" for stats in bad]
    if annotations:
        source.are_drafts = bool(annotations.originals)
        source.has_whole_lines = bool(annotations.stroked) and "undrawn" not in source.parts[0].settings
        if not (alone or options.confirm):
            _leave_out_untouched(source, annotations, spec)

    lines = dict(val="held out of train, by name (--val-share, --seed)", test="the same as val") | layout.summary()
    source.summary = {key: lines[key] for key in ("format", *SPLITS) if key in lines}
    if folders := [f"{folder} ({name})" for name, split in splits.items() for folder in split.drafts]:
        source.summary["drafts"] = f"{', '.join(folders)}, joined by class name"
    background_name = "none" if background is None else classes.names[background]
    source.summary |= classes.summary()
    source.summary["background"] = f"{background_name}, {reason} (--background). Dice scores every other class"
    if copies := drop_copies(source.parts):
        source.summary["copies"] = f"left out of train, since val or test has them too: {format_list(copies)}"
    return source


def _mask_classes(settings: dict[str, Any], source: Source) -> MaskClasses:
    """The classes that a dataset's masks can hold, with their values."""
    values = settings.get("mask_values") or range(len(source.names))
    held = [label for label, value in enumerate(values) if value is not None]
    return MaskClasses(
        [source.names[label] for label in held],
        [as_value(values[label]) for label in held],
        list(map(as_value, settings.get("void_values", ()))),
        [source.palette[label] for label in held],
        by_colour=any(map(np.ndim, values)),
        soft_edges=settings.get("soft_edges", False),
    )


def source_of_config(cfg: Config, options: InitOptions) -> Source:
    """The data of a config that `init`, `fit` or `teach` wrote, in its splits."""
    datasets = {name: dataset for name in SPLITS if (dataset := split_dataset(cfg.to_dict(), name))}
    kinds = {dataset.get("type") for dataset in datasets.values()}
    if "train" not in datasets or not kinds <= {"FolderSegDataset", "ExportDataset"}:
        raise ConfigError(
            f"The data of {cfg.filename} cannot be joined with other labels, since it is not in FolderSegDataset "
            "or ExportDataset. Give `mmseg-vbll init` its folder."
        )
    config = Path(cfg.filename).absolute()
    # The folder may be a copy, or have moved. `teach` lists its own answers last.
    if written_by(config) == "teach" and config.with_name(ANSWERS_FILE).is_file():
        *earlier, answers = parts_of(datasets["train"])
        datasets["train"] |= join_parts([*earlier, answers | dict(data_root=str(config.parent.resolve()))])
    if datasets.get("test") == datasets.get("val"):
        datasets.pop("test", None)
    shared = dict(metainfo=datasets["train"].get("metainfo"), lazy_init=True)
    spec = DATASETS.build(parts_of(datasets["train"])[0] | shared).spec
    source = Source(options.data, spec.classes, list(map(list, spec.encoding.palette)), spec.background)
    if options.background is not None:
        table = {name: label for label, name in enumerate(source.names)}
        named = match_names([options.background], [table], "--background")
        source.background = named.get(
            options.background, None if options.background.lower() == "none" else source.background
        )
    source.summary = dict(format="a config's data", classes=", ".join(spec.classes))
    for name, settings in ((name, part) for name, dataset in datasets.items() for part in parts_of(dataset)):
        pairing, spec = DATASETS.build(settings | shared).own_pairs()
        source.parts.append(part := Part(name, settings, scan(pairing.pairs, spec, name, options)))
        # As in `teach`, an image can be deleted though its answers cannot.
        gone = [stats for stats in part.scanned if not stats.pair.image.exists()]
        if gone and settings.get("format") == "answers":
            part.exclude(gone)
            names = format_list(stats.pair.image for stats in gone)
            source.warnings.append(f"These images are gone, so their answers are left out: {names}.")
        refuse([problem for stats in part.scanned for problem in stats.problems])
        source.partial |= _partial(part.scanned, spec)
        if "mask_values" in settings or settings["type"] == "FolderSegDataset":
            source.encodings.append(_mask_classes(settings, source))
        elif settings["format"] == "labelme" and "undrawn" not in settings:
            annotations = find_annotations(Path(settings["data_root"]), ["labelme"])
            source.has_whole_lines |= bool(annotations and annotations.stroked and not annotations.originals)
    return source
