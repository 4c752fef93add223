"""Infer the classes and the void values from the masks and the flags."""

import itertools
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from matplotlib import colormaps

from mmseg_vbll.apis.initialisation.source import Code
from mmseg_vbll.datasets import CamVidDataset
from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.io.annotations.class_files import first_bad_name, parse_entry, parse_value, read_class_file
from mmseg_vbll.io.annotations.names import is_background
from mmseg_vbll.io.masks import REST, Value, as_value, colour_of, spelled
from mmseg_vbll.labels import MaskEncoding, MaskSpec
from mmseg_vbll.labels.encoding import USUAL_VOID
from mmseg_vbll.labels.mask_file import MaskContent
from mmseg_vbll.labels.matching import is_placeholder
from mmseg_vbll.labels.palettes import palette_clash
from mmseg_vbll.labels.problems import format_list
from mmseg_vbll.labels.soft_edges import true_values, without_edges
from mmseg_vbll.labels.spec import background_in

# More values than this are more often instances or smoothed edges than classes.
_MAX_UNNAMED = 40
_MAX_CLASSES = 255


@dataclass(frozen=True)
class Classes:
    """`values` has each class's number or colour in the masks. `remark` says what was assumed, if anything."""

    names: list[str]
    values: list[Value]
    void: list[Value]
    palette: list[list[int]]
    by_colour: bool = False
    remark: str = ""
    soft_edges: bool = False

    def in_files(self, values: list[Value]) -> list[Any]:
        return [colour_of(value) if self.by_colour and value != REST else value for value in values]

    def spec(self, orientation: str | None) -> MaskSpec:
        encoding = MaskEncoding.of(self.in_files(self.values), self.void, (), 255)
        spec = MaskSpec(self.names, encoding, background_in(dict(classes=self.names)), orientation)
        return spec.with_encoding(void_is_stated=True, soft_edges=self.soft_edges, palette=self.palette)

    def settings(self, always: bool = False) -> dict[str, Any]:
        """The dataset's arguments for the masks' values. `always` states even the default values."""
        values = self.in_files(self.values)
        own = (
            Code("palette")
            if values == self.palette
            else (always or values != list(range(len(values)))) and values
        )
        optional = dict(mask_values=own, soft_edges=self.soft_edges)
        stated = {name: value for name, value in optional.items() if value}
        return stated | dict(void_values=self.in_files(self.void))

    def summary(self) -> dict[str, str]:
        pairs = (f"{name}={spelled(value)}" for name, value in zip(self.names, self.values, strict=True))
        lines = dict(classes=f"{' '.join(pairs)} (--classes). {self.remark}".strip())
        lines["void"] = f"{format_list(map(spelled, self.void)) or 'none'} (--void)"
        if self.soft_edges:
            fate = "thresholded halfway between the two" if self.spec(None).encoding.has_two_levels else "void"
            lines["edges"] = f"the masks are smoothed or JPEG, so other values are {fate} (`soft_edges`)"
        return lines


def parse_void(given: Sequence[object] | None) -> list[Value] | None:
    if given is None or [str(text).lower() for text in given] == ["none"]:
        return None if given is None else []
    values = [value for text in given if (value := parse_value(str(text))) is not None and value != REST]
    if len(values) != len(given):
        raise ConfigError(
            f"--void {format_list(given)} is not understood. Give numbers, colours as R,G,B, or `none`."
        )
    return values


def class_file_of(given: Sequence[str] | None) -> Path | None:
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


def choose_palette(values: Sequence[Value], shown: dict[Value, Value]) -> list[list[int]]:
    """Return the masks' own colours if they are distinct, and otherwise colours from a colour map."""
    own = [None if value == REST else shown.get(value) for value in values]
    if None not in own and len(set(own)) == len(own) and any(isinstance(colour, tuple) for colour in own):
        return [colour_of(colour) for colour in own if colour is not None]
    if len(values) <= 20:
        colours = [colormaps["tab20"](index) for index in [*range(0, 20, 2), *range(1, 20, 2)]]
    else:
        colours = [colormaps["turbo"](index * 0.618 % 1) for index in range(len(values))]
    return [[round(255 * part) for part in colour[:3]] for colour in colours[: len(values)]]


def _guess_void(numbers: list[int], masks: Sequence[MaskContent], count: int | None, where: str) -> list[Value]:
    top = [value for value in numbers if value in USUAL_VOID]
    rest = [value for value in numbers if value not in top]
    if not top or (len(rest) < 2 and count in (None, 2)):
        return []
    mixed_foreground = rest == [0, 1] and not any(1 in mask.counts and top[0] in mask.counts for mask in masks)
    if mixed_foreground and count in (None, 2):
        raise DataError(
            f"Some masks in {where} hold 1, others {top[0]}, and none both. If they mean one class, save all "
            f"masks alike. Otherwise add --void {top[0]}, or --void none."
        )
    small = max(rest, default=0) < (count or max(4 * len(rest), _MAX_UNNAMED))
    if count != len(numbers) and (small or count == len(rest)):
        return list(top)
    if count == len(numbers) and not small:
        return []
    raise DataError(
        f"The masks in {where} hold {format_list(numbers)}, where {top[0]} could be a class or void. "
        f"Add --void {top[0]} or --void none."
    )


def _look_like_instances(masks: Sequence[MaskContent]) -> bool:
    """Return whether the masks seem to number objects: each holds 0 to n, and n varies from mask to mask."""
    lengths = {len(mask.counts) for mask in masks}
    return len(lengths) > 2 and all(list(mask.counts) == list(range(len(mask.counts))) for mask in masks)


def _assign(found: list[Value], void: list[Value], count: int, by_colour: bool, where: str) -> list[Value]:
    """Choose the mask value of each of `count` classes that were given by name only."""
    listed = "; ".join(map(spelled, found[:_MAX_UNNAMED]))
    if by_colour:
        if count == len(found) == 2 and found[0] == 0:
            return found
        raise DataError(
            f"The masks in {where} have the colours {listed}, in no order. Write each of --classes as NAME=R,G,B."
        )
    counted: list[Value] = list(
        itertools.islice((value for value in itertools.count() if value not in void), count)
    )
    if set(found) <= set(counted):
        return counted
    if len(found) == count:
        return found
    raise DataError(
        f"--classes names {count} classes, but the masks in {where} hold {len(found)} values: {listed}. "
        "Name those that mean no label with --void, or write each class as NAME=VALUE."
    )


def check_count(found: Classes, masks: Sequence[MaskContent], file: Path | None) -> None:
    """Names without values must fit the masks. A title, or a missing background, would shift each by one."""
    names, seen = found.names, {value for mask in masks for value in mask.counts}
    if found.by_colour or all(map(is_placeholder, names)) or (is_background(names[0]) and found.values[0] == 0):
        return
    first, last = found.values[0], found.values[-1]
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


def find_classes(
    masks: Sequence[MaskContent],
    named: dict[str, Value | None] | None,
    void: list[Value] | None,
    where: str,
    like_camvid: bool,
) -> Classes:
    """Infer the classes. `named` and `void` come from the flags, and `where` names the folder in messages."""
    asked = [as_value(value) for value in (*(named or {}).values(), *(void or ())) if value is not None]
    seen = {value for mask in masks for value in mask.counts}
    # Flags that account for every value leave none to be an edge.
    all_named = REST in asked or len(seen) <= len(named or ()) + len(void or ())
    lossy = any(mask.lossy for mask in masks)
    true = true_values(masks) if lossy or not (all_named or _look_like_instances(masks)) else None
    if true is None:
        masks = [mask for mask in masks if not mask.lossy]
        if not masks:
            raise DataError(
                f"The masks in {where} have lossy compression, such as JPEG's, and do not show just two far-apart "
                "values, such as 0 and 255. Export them again as PNG; converting them would keep the damage."
            )
        return _find_classes(masks, named, void, where, like_camvid)
    clean = [without_edges(mask, {*true, *asked}) for mask in masks]
    return replace(_find_classes(clean, named, void, where, like_camvid), soft_edges=True)


def _find_classes(
    masks: Sequence[MaskContent],
    named: dict[str, Value | None] | None,
    void: list[Value] | None,
    where: str,
    like_camvid: bool,
) -> Classes:
    asked = [*(named or {}).values(), *(void or ())]
    values_seen = [value for mask in masks for value in mask.counts]
    by_index = any(isinstance(value, int) for value in (named or {}).values())
    by_colour = any(isinstance(value, tuple) for value in (*values_seen, *asked))
    by_colour |= not by_index and palette_clash(masks) is not None
    void = void and [as_value(value) for value in void]
    shown = {value: colour for mask in masks for value, colour in (mask.colours or {}).items()}
    seen = Counter(
        mask.colours[value] if by_colour and mask.colours else value for mask in masks for value in mask.counts
    )
    found, remark = sorted(seen, key=colour_of), ""
    if like_camvid and found == list(range(12)) and named is None and void in (None, [11]):
        names, palette = (list(CamVidDataset.METAINFO[key]) for key in ("classes", "palette"))
        return Classes(names, found[:11], [11], palette, remark="The folders and values are CamVid's.")
    if named is None and (len(found) > _MAX_UNNAMED or _look_like_instances(masks)):
        raise DataError(
            f"The masks in {where} hold {len(found)} different values. If they number objects, add --classes "
            "background=0 object=rest. If they are classes, give their names or their number with --classes."
        )
    if absent := [value for value in void or () if value not in found and (by_colour or value not in USUAL_VOID)]:
        listed = "; ".join(map(spelled, found[:_MAX_UNNAMED]))
        raise DataError(f"No mask in {where} holds {spelled(absent[0])}, only {listed}. Correct --void.")

    given = [as_value(value) for value in (named or {}).values() if value is not None]
    # A GeoTIFF's no-data value is void, unless it is needed as a class: tools often give the background that tag.
    tags = {mask.no_data for mask in masks} & {*found} - {*given}
    unlabelled: list[Value] = [value for value in found if value in (*tags, *USUAL_VOID) and value not in given]
    if void is None and tags and REST not in given and len(found) - len(unlabelled) >= (len(named or ()) or 2):
        void = unlabelled
    elif void and len(found) - len({*void, *tags}) >= (len(named or ()) or 2):
        void += [value for value in found if value in tags and value not in void]
    elif void is None and (given or by_colour):
        guessing = not by_colour and REST not in given
        void = [value for value in found if value in USUAL_VOID and value not in given and guessing]
    elif void is None:
        numbers = [value for value in found if isinstance(value, int)]
        void = _guess_void(numbers, masks, len(named) if named else None, where)
    found = [value for value in found if value not in void]
    values = given or (_assign(found, void, len(named), by_colour, where) if named else found)
    if len(values) < 2:
        raise DataError(
            f"The masks in {where} hold only {format_list(map(spelled, values)) or 'void'}, so there are fewer "
            "than two classes. Check the masks, and --void."
        )
    names = list(named or (f"class_{spelled(value).replace(',', '_')}" for value in values))
    if named is None and len(values) == 2 and values[0] == 0:
        names = ["background", "foreground"]
    if values in ([0, 255], [0, 65535]):
        remark = f"The masks hold 0 and {values[1]}, which are read as two classes, and not as void."
    palette = choose_palette(values, dict(zip(values, values, strict=True)) if by_colour else shown)
    return Classes(names, values, void, palette, by_colour, remark)
