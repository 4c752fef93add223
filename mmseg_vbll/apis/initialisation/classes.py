"""Infer the classes and the void values from the masks and the flags."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmseg.datasets import PascalVOCDataset

from mmseg_vbll.apis.initialisation.options import InitOptions
from mmseg_vbll.datasets.public import CamVidDataset, CityscapesLabelIdsDataset, distinct_colours
from mmseg_vbll.errors import ConfigError, DataError, format_list
from mmseg_vbll.io.annotations.class_names import first_bad_name, is_background, parse_entry, read_class_file
from mmseg_vbll.io.mask_values import REST, Value, as_rgb, as_value, format_value, parse_value
from mmseg_vbll.labels import MaskEncoding, MaskSpec
from mmseg_vbll.labels.by_name import is_placeholder
from mmseg_vbll.labels.checks import palette_clash
from mmseg_vbll.labels.mask_file import MaskContent
from mmseg_vbll.labels.soft_edges import true_values, without_edges
from mmseg_vbll.labels.spec import USUAL_VOID, background_in

#: The names of two classes that nobody has named, if the first is 0.
UNNAMED_PAIR = ["background", "foreground"]
# More values than this are more often instances or smoothed edges than classes.
_MAX_UNNAMED = 40
_MAX_CLASSES = 255


@dataclass(frozen=True)
class MaskClasses:
    """Classes that are told apart by their values in the masks.

    Attributes:
        values: each class's number or colour.
        remark: what was assumed, if anything.
        named_by_order: whether --classes gave the names without their values.
    """

    names: list[str]
    values: list[Value]
    void: list[Value]
    palette: list[list[int]]
    by_colour: bool = False
    remark: str = ""
    soft_edges: bool = False
    named_by_order: bool = False

    def _for_config(self, values: list[Value]) -> list[Any]:
        return [as_rgb(value) if self.by_colour and value != REST else value for value in values]

    def spec(self, orientation: str | None) -> MaskSpec:
        encoding = MaskEncoding.of(self._for_config(self.values), self.void, (), 255)
        spec = MaskSpec(self.names, encoding, background_in(dict(classes=self.names)), orientation)
        return spec.with_encoding(void_is_stated=True, soft_edges=self.soft_edges, palette=self.palette)

    def settings(self) -> dict[str, Any]:
        """Return the dataset's arguments for reading the masks."""
        soft_edges = dict(soft_edges=True) if self.soft_edges else {}
        return dict(
            mask_values=self._for_config(self.values), **soft_edges, void_values=self._for_config(self.void)
        )

    def summary(self) -> dict[str, str]:
        pairs = (f"{name}={format_value(value)}" for name, value in zip(self.names, self.values, strict=True))
        lines = dict(classes=f"{' '.join(pairs)} (--classes). {self.remark}".strip())
        lines["void"] = f"{format_list(map(format_value, self.void)) or 'none'} (--void)"
        if self.soft_edges:
            fate = "thresholded halfway between the two" if self.spec(None).encoding.has_two_levels else "void"
            lines["edges"] = f"the masks are smoothed or JPEG, so other values are {fate} (`soft_edges`)"
        return lines


def _parse_void(given: Sequence[object]) -> list[Value]:
    if [str(text).lower() for text in given] == ["none"]:
        return []
    values = [value for text in given if (value := parse_value(str(text))) is not None and value != REST]
    if len(values) != len(given):
        raise ConfigError(
            f"--void {format_list(given)} is not understood. Give numbers, colours as R,G,B, or `none`."
        )
    return values


def class_file_of(given: Sequence[str] | None) -> Path | None:
    """Return the file that --classes names, if it is one."""
    # Path.is_file raises for a word that is too long for a file name.
    return Path(given[0]) if given and len(given) == 1 and os.path.isfile(given[0]) else None


def parse_classes(given: Sequence[str]) -> dict[str, Value | None]:
    """Map each class name to its mask value, or to None. One word is a count, a file or a list with commas."""
    if len(given) == 1 and str(given[0]).isdecimal():
        given = [f"class_{index}" for index in range(min(int(given[0]), _MAX_CLASSES + 1))]
    if file := class_file_of(given):
        classes = read_class_file(file)
    else:
        entries = [parse_entry(text) for text in (given[0].split(",") if len(given) == 1 else given)]
        if (bad := first_bad_name(name for name, _ in entries)) is not None:
            raise ConfigError(f"--classes has {bad!r}, which is empty, repeated or unprintable. Name each once.")
        classes = dict(entries)
    if not 2 <= len(classes) <= _MAX_CLASSES:
        raise ConfigError(
            f"--classes {format_list(given)} does not give 2 to {_MAX_CLASSES} classes. "
            "Name them all, the background too, or give a file that exists and has one on each line."
        )
    if len({value is None for value in classes.values()}) > 1:
        raise ConfigError("--classes gives a value for only some classes. Write all as NAME=VALUE, or none.")
    return classes


@dataclass(frozen=True)
class ClassFlags:
    """--classes and --void, for masks that are read by value.

    Attributes:
        names: the classes' names. Empty without --classes.
        values: their values. Empty if they have none.
        void: None without --void.
        file: the file that --classes names, if any.
        has_colours: whether any value was written as a colour.
        has_numbers: whether a class's value was written as a number.
    """

    names: list[str]
    values: list[Value]
    void: list[Value] | None
    file: Path | None
    has_colours: bool
    has_numbers: bool

    @classmethod
    def parse(cls, options: InitOptions) -> "ClassFlags":
        void = None if options.void is None else _parse_void(options.void)
        classes = {} if options.classes is None else parse_classes(options.classes)
        values = [value for value in classes.values() if value is not None]
        return cls(
            names=list(classes),
            values=list(map(as_value, values)),
            void=void and list(map(as_value, void)),
            file=class_file_of(options.classes),
            has_colours=any(isinstance(value, tuple) for value in (*values, *(void or ()))),
            has_numbers=any(isinstance(value, int) for value in values),
        )


def _listed(values: Sequence[Value]) -> str:
    return "; ".join(map(format_value, values[:_MAX_UNNAMED]))


def _choose_palette(values: Sequence[Value], shown: dict[Value, Value]) -> list[list[int]]:
    """Return the colours that the masks show the values in, if those are distinct and not all grey."""
    colours = [shown[value] for value in values if value != REST and value in shown]
    if len(set(colours)) == len(values) and any(isinstance(colour, tuple) for colour in colours):
        return list(map(as_rgb, colours))
    return distinct_colours(len(values))


def _guess_void(numbers: list[int], masks: Sequence[MaskContent], count: int | None, where: str) -> list[Value]:
    """Decide whether 255, or another usual void value, is void here. `count` is the number of named classes."""
    usual: list[Value] = [value for value in numbers if value in USUAL_VOID]
    others = [value for value in numbers if value not in usual]
    if not usual or (len(others) < 2 and count in (None, 2)):
        return []
    mixed_foreground = others == [0, 1] and not any(1 in mask.counts and usual[0] in mask.counts for mask in masks)
    if mixed_foreground and count in (None, 2):
        raise DataError(
            f"Some masks in {where} hold 1, others {usual[0]}, and none both. If they mean one class, save all "
            f"masks alike. Otherwise add --void {usual[0]}, or --void none."
        )
    small = max(others, default=0) < (count or max(4 * len(others), _MAX_UNNAMED))
    if count != len(numbers) and (small or count == len(others)):
        return list(usual)
    if count == len(numbers) and not small:
        return []
    raise DataError(
        f"The masks in {where} hold {format_list(numbers)}, where {usual[0]} could be a class or void. "
        f"Add --void {usual[0]} or --void none."
    )


def _choose_void(
    seen: list[Value], masks: Sequence[MaskContent], flags: ClassFlags, by_colour: bool, where: str
) -> list[Value]:
    """Return those of the `seen` values that mean no label, with any others that --void gives."""
    # A GeoTIFF's no-data value is void, unless it is needed as a class: tools often give the background that tag.
    tags = {mask.no_data for mask in masks}
    no_data = [value for value in seen if value in tags and value not in flags.values]
    needed = len(flags.names) or 2
    if flags.void is not None:
        for value in flags.void:
            if value not in seen and (by_colour or value not in USUAL_VOID):
                raise DataError(
                    f"No mask in {where} holds {format_value(value)}, only {_listed(seen)}. Correct --void."
                )
        more = [value for value in no_data if value not in flags.void]
        return flags.void + more if flags.void and len(seen) - len({*flags.void, *more}) >= needed else flags.void
    if REST in flags.values:
        return []
    usual: list[Value] = [value for value in seen if value in USUAL_VOID and value not in flags.values]
    if no_data and len(seen) - len({*no_data, *usual}) >= needed:
        return [value for value in seen if value in no_data or value in usual]
    if by_colour:
        return []
    if flags.values:
        return usual
    return _guess_void([value for value in seen if isinstance(value, int)], masks, len(flags.names) or None, where)


def _look_like_instances(masks: Sequence[MaskContent]) -> bool:
    """Return whether the masks seem to number objects: each holds 0 to n, and n varies from mask to mask."""
    lengths = {len(mask.counts) for mask in masks}
    return len(lengths) > 2 and all(list(mask.counts) == list(range(len(mask.counts))) for mask in masks)


def _assign_values(seen: list[Value], void: list[Value], count: int, by_colour: bool, where: str) -> list[Value]:
    """Choose the mask value of each of `count` classes that were given by name only."""
    listed = _listed(seen)
    if by_colour:
        if count == len(seen) == 2 and seen[0] == 0:
            return seen
        raise DataError(
            f"The masks in {where} have the colours {listed}, in no order. Write each of --classes as NAME=R,G,B."
        )
    free: list[Value] = [value for value in range(count + len(void)) if value not in void]
    indices = free[:count]
    if set(seen) <= set(indices):
        return indices
    if len(seen) == count:
        return seen
    raise DataError(
        f"--classes names {count} classes, but the masks in {where} hold {len(seen)} values: {listed}. "
        "Name those that mean no label with --void, or write each class as NAME=VALUE."
    )


def _check_names_fit(classes: MaskClasses, masks: Sequence[MaskContent], file: Path | None) -> None:
    """Names without values must fit the masks. A title, or a missing background, would shift each by one."""
    names, seen = classes.names, {value for mask in masks for value in mask.counts}
    if (
        classes.by_colour
        or all(map(is_placeholder, names))
        or (is_background(names[0]) and classes.values[0] == 0)
    ):
        return
    first, last = classes.values[0], classes.values[-1]
    if first not in seen or (file and last not in seen):
        value, name = (first, names[0]) if first not in seen else (last, names[-1])
        cause = f"no mask holds {value}, the value that {name!r} would have"
        cause += f". Its first line, {names[0]!r}, may be a heading" if file and first in seen else ""
    elif first == 0 and last == len(names) and last not in USUAL_VOID:
        cause = f"the masks hold values from 0 to {last}, so {names[0]!r} could be 0 or 1"
    else:
        return
    form = "each line as NAME,VALUE" if file else "each class as NAME=VALUE"
    raise DataError(f"{file or '--classes'} has {len(names)} names, but {cause}. Write {form}.")


def _from_exact_masks(
    masks: Sequence[MaskContent], flags: ClassFlags, where: str, resembles: str | None
) -> MaskClasses:
    """Infer the classes from masks that have no smoothed edges."""
    by_colour = flags.has_colours or any(isinstance(value, tuple) for mask in masks for value in mask.counts)
    by_colour |= not flags.has_numbers and palette_clash(masks) is not None
    shown = (
        mask.colours[value] if by_colour and mask.colours else value for mask in masks for value in mask.counts
    )
    seen = sorted(dict.fromkeys(shown), key=as_rgb)
    if resembles == "camvid" and seen == list(range(12)) and not flags.names and flags.void in (None, [11]):
        names, palette = (list(CamVidDataset.METAINFO[key]) for key in ("classes", "palette"))
        return MaskClasses(names, seen[:11], [11], palette, remark="The folders and values are CamVid's.")
    if not flags.names and (len(seen) > _MAX_UNNAMED or _look_like_instances(masks)):
        raise DataError(
            f"The masks in {where} hold {len(seen)} different values. If they number objects, add --classes "
            "background=0 object=rest. If they are classes, give their names or their number with --classes."
        )

    void = _choose_void(seen, masks, flags, by_colour, where)
    values = flags.values or [value for value in seen if value not in void]
    if flags.names and not flags.values:
        values = _assign_values(values, void, len(flags.names), by_colour, where)
    if len(values) < 2:
        raise DataError(
            f"The masks in {where} hold only {format_list(map(format_value, values)) or 'void'}, so there are "
            "fewer than two classes. Check the masks, and --void."
        )
    names, remark = flags.names or [f"class_{format_value(value).replace(',', '_')}" for value in values], ""
    if not flags.names and len(values) == 2 and values[0] == 0:
        names = list(UNNAMED_PAIR)
    if values in ([0, 255], [0, 65535]):
        remark = f"The masks hold 0 and {values[1]}, which are read as two classes, and not as void."
    in_palettes = {value: colour for mask in masks for value, colour in (mask.colours or {}).items()}
    palette = _choose_palette(values, {value: value for value in values} if by_colour else in_palettes)
    return MaskClasses(names, values, void, palette, by_colour, remark)


def _exact_masks(masks: Sequence[MaskContent], flags: ClassFlags, where: str) -> tuple[list[MaskContent], bool]:
    """Return the masks without the values that smoothing or JPEG leaves along edges, and whether there are any."""
    stated, seen = {*flags.values, *(flags.void or ())}, {value for mask in masks for value in mask.counts}
    # Flags that account for every value leave none to be an edge.
    all_named = REST in stated or len(seen) <= len(flags.names) + len(flags.void or ())
    may_have_edges = any(mask.lossy for mask in masks) or not (all_named or _look_like_instances(masks))
    if may_have_edges and (drawn := true_values(masks)) is not None:
        return [without_edges(mask, {*drawn, *stated}) for mask in masks], True
    if not (lossless := [mask for mask in masks if not mask.lossy]):
        raise DataError(
            f"The masks in {where} have lossy compression, such as JPEG's, and do not show just two far-apart "
            "values, such as 0 and 255. Export them again as PNG; converting them would keep the damage."
        )
    return lossless, False


def find_classes(
    masks: Sequence[MaskContent], flags: ClassFlags, where: str, resembles: str | None
) -> MaskClasses:
    """Infer the classes. `where` names the folder in messages, and `resembles` is its layout's."""
    if resembles == "cityscapes" and not flags.names and flags.void is None:
        meta, settings = CityscapesLabelIdsDataset.METAINFO, CityscapesLabelIdsDataset.SETTINGS
        names, values, void = list(meta["classes"]), settings["mask_values"], settings["void_values"]
        return MaskClasses(names, values, void, meta["palette"], remark="The names are Cityscapes'.")
    exact, soft_edges = _exact_masks(masks, flags, where)
    classes = replace(_from_exact_masks(exact, flags, where, resembles), soft_edges=soft_edges)
    if resembles == "voc" and not flags.names and (classes.values, classes.void) == (list(range(21)), [255]):
        return replace(
            classes, names=list(PascalVOCDataset.METAINFO["classes"]), remark="The names are PASCAL VOC's."
        )
    if flags.names and not flags.values:
        _check_names_fit(classes, masks, flags.file)
        return replace(classes, named_by_order=True)
    return classes
