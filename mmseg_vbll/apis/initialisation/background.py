"""Settle which class is the background, which Dice leaves out and labelling tools leave undrawn."""

import re
from collections import Counter
from collections.abc import Sequence

from mmseg_vbll.datasets.checks import count_labels
from mmseg_vbll.datasets.survey import PairStats
from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.io.annotations.names import match_names, name_key
from mmseg_vbll.labels import MaskSpec
from mmseg_vbll.labels.matching import is_placeholder
from mmseg_vbll.labels.problems import format_list

# A class with this share of the images' outermost pixels surrounds the others.
_SURROUNDS = 0.8
# These names never choose the background. They only spare a question where the masks agree.
_BACKDROP = (
    r"^(not? |non|(class|label)? ?0$)|\b(back ?g\w+|bk?gd?|ground|soil|tissue|normal|healthy|intact|clear|negative"
    r"|others?|rest|none|nothing|empty|outside|void|unknown|un(label|classifi)\w+)\b"
)


def _is_backdrop(name: str) -> bool:
    return re.search(_BACKDROP, name_key(name)) is not None


def _dominant(spec: MaskSpec, findings: Sequence[PairStats]) -> tuple[int | None, float]:
    """The class that surrounds the others, or else that of the value 0 if it fills most masks; and 0's share."""
    pixels, border, void = Counter[int](), Counter[int](), spec.encoding.ignore_index
    for finding in findings:
        pixels += count_labels(spec, finding)
        border += count_labels(spec, finding, finding.border)
    del pixels[void]
    # A few strokes that reach the border surround nothing.
    least = border.total() / 4
    del border[void]
    zero = spec.encoding.labels.get(0, void)
    share = pixels[zero] / max(pixels.total(), 1)
    around = (label for label, count in border.items() if count > max(least, _SURROUNDS * border.total()))
    return next(around, zero if share > (0.5 if len(spec.classes) > 2 else 2 / 3) else None), share


def find_background(spec: MaskSpec, findings: Sequence[PairStats], by_order: bool) -> tuple[int | None, str]:
    """The background, and why. With `by_order`, the classes were named with no values, and so may be shifted."""
    (dominant, share), names = _dominant(spec, findings), spec.classes
    zero, are_two = spec.encoding.labels.get(0), len(names) == 2
    if by_order and dominant is not None and (are_two or dominant == zero):
        name, values = names[dominant], {label: value for value, label in spec.encoding.labels.items()}
        if not (_is_backdrop(name) or name.startswith("class_")):
            raise DataError(
                f"--classes would give {name!r} the value {values[dominant]}, which fills most of the masks as a "
                "background does. Write each class as NAME=VALUE, or as NAME,VALUE in a file, the background too."
            )
    if spec.background is not None:
        return spec.background, "by its name"
    if dominant is not None:
        return dominant, "which surrounds the other classes or fills most of the masks"
    if not (are_two and zero in (0, 1)):
        return None, "since no class surrounds the others"
    if (
        _is_backdrop(names[zero])
        or is_placeholder(names[zero])
        or (share > 0.4 and not _is_backdrop(names[1 - zero]))
    ):
        return zero, "which is 0 in the masks"
    raise DataError(
        f"The masks do not show whether {names[0]!r} or {names[1]!r} is the background, which Dice leaves out. "
        "Add --background with its name, or --background none."
    )


def parse_background(given: str, classes: Sequence[str]) -> int | None:
    found = match_names([given], [{name: index for index, name in enumerate(classes)}], "--background")
    if not found and given.lower() != "none":
        raise ConfigError(f"--background {given} is no class. Choose from {format_list(classes)}, or `none`.")
    return found.get(given)
