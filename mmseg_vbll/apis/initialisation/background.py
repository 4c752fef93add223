"""Choose which class is the background, which Dice leaves out and labelling tools leave undrawn."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from mmseg_vbll.apis.initialisation.classes import UNNAMED_PAIR, MaskClasses
from mmseg_vbll.apis.initialisation.exports import Classes, ExportClasses
from mmseg_vbll.apis.initialisation.options import InitOptions
from mmseg_vbll.datasets.scan import PairStats
from mmseg_vbll.errors import ConfigError, DataError, format_list
from mmseg_vbll.io.annotations.class_names import match_names, name_key
from mmseg_vbll.labels import MaskSpec
from mmseg_vbll.labels.by_name import is_placeholder

# A class with this share of the images' outermost pixels surrounds the others.
_SURROUNDS = 0.8
# These names never choose the background. They only spare a question where the masks agree.
_BACKGROUND_WORDS = (
    r"^(not? |non|(class|label)? ?0$)|\b(back ?g\w+|bk?gd?|ground|soil|tissue|normal|healthy|intact|clear|negative"
    r"|others?|rest|none|nothing|empty|outside|void|unknown|un(label|classifi)\w+)\b"
)


def _sounds_like_background(name: str) -> bool:
    return re.search(_BACKGROUND_WORDS, name_key(name)) is not None


def _dominant(spec: MaskSpec, scanned: Sequence[PairStats]) -> tuple[int | None, float]:
    """Return the class that surrounds the others, or else that of 0 if it fills most masks; and 0's share."""
    pixels, border, void = Counter[int](), Counter[int](), spec.encoding.ignore_index
    for stats in scanned:
        pixels += stats.count_labels(spec)
        border += stats.count_labels(spec, stats.border)
    # A few strokes that reach the border surround nothing.
    least = border.total() / 4
    del pixels[void], border[void]
    zero = spec.encoding.labels.get(0, void)
    share = pixels[zero] / max(pixels.total(), 1)
    for label, count in border.items():
        if count > max(least, _SURROUNDS * border.total()):
            return label, share
    return zero if share > (0.5 if len(spec.classes) > 2 else 2 / 3) else None, share


def _check_dominant_name(spec: MaskSpec, dominant: int) -> None:
    """Refuse names, given without values, that seem to leave out the background or to be in the wrong order."""
    names, values = spec.classes, {label: value for value, label in spec.encoding.labels.items()}
    if _sounds_like_background(names[dominant]) or names[dominant].startswith("class_"):
        return
    # 0 and 1 are the indices of two classes, so `sea ship` is taken at its word, but `polyp tissue` is not.
    if len(names) == 2 and (values[0], values[1], dominant) == (0, 1, 0) and not _sounds_like_background(names[1]):
        return
    raise DataError(
        f"--classes would give {names[dominant]!r} the value {values[dominant]}, which fills most of the masks as "
        "a background does. Write each class as NAME=VALUE, or as NAME,VALUE in a file, the background too."
    )


def _from_masks(spec: MaskSpec, scanned: Sequence[PairStats], named_by_order: bool) -> tuple[int | None, str]:
    (dominant, zero_share), names = _dominant(spec, scanned), spec.classes
    zero, are_two = spec.encoding.labels.get(0), len(names) == 2
    if named_by_order and dominant is not None and (are_two or dominant == zero):
        _check_dominant_name(spec, dominant)
    if spec.background is not None:
        return spec.background, "by its name"
    if dominant is not None:
        return dominant, "which surrounds the other classes or fills most of the masks"
    if not (are_two and zero in (0, 1)):
        return None, "since no class surrounds the others"
    name_agrees = _sounds_like_background(names[zero]) or is_placeholder(names[zero])
    if name_agrees or (zero_share > 0.4 and not _sounds_like_background(names[1 - zero])):
        return zero, "which is 0 in the masks"
    raise DataError(
        f"The masks do not show whether {names[0]!r} or {names[1]!r} is the background, which Dice leaves out. "
        "Add --background with its name, or --background none."
    )


def _from_flag(text: str, names: Sequence[str]) -> int | None:
    matched = match_names([text], [{name: index for index, name in enumerate(names)}], "--background")
    if not matched and text.lower() != "none":
        raise ConfigError(f"--background {text} is no class. Choose from {format_list(names)}, or `none`.")
    return matched.get(text)


def choose_background(
    classes: Classes, scanned: Sequence[PairStats], options: InitOptions
) -> tuple[Classes, int | None, str]:
    """Return the classes, the background's index, and the reason for it.

    Two classes that nobody has named swap their names if the masks are inverted.
    """
    spec = classes.spec(None)
    if options.background is not None:
        return classes, _from_flag(options.background, classes.names), "as asked"
    if isinstance(classes, ExportClasses) and (classes.annotations.has_shapes or classes.annotations.originals):
        drawn = classes.annotations.format == "answers" or spec.background is None
        return classes, spec.background, "by the classes' names" if drawn else "by what is left undrawn"
    if isinstance(classes, MaskClasses) and options.classes is None and classes.names == UNNAMED_PAIR:
        index, reason = _from_masks(replace(spec, background=None), scanned, named_by_order=False)
        return replace(classes, names=classes.names[::-1]) if index else classes, index, reason
    index, reason = _from_masks(spec, scanned, isinstance(classes, MaskClasses) and classes.named_by_order)
    return classes, index, reason
