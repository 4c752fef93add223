"""Settle which class is the background, which Dice leaves out and labelling tools leave undrawn."""

import re
from collections import Counter
from collections.abc import Sequence

from mmseg_vbll.datasets.checks import count_labels
from mmseg_vbll.datasets.survey import Finding
from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.files.annotations.names import is_background, match_names, name_key
from mmseg_vbll.labels import MaskSpec
from mmseg_vbll.labels.matching import is_placeholder
from mmseg_vbll.labels.problems import some_of

# A class with this share of the images' outermost pixels surrounds the others.
_SURROUNDS = 0.8
# Only these names are taken, with no question, for the class that fills most of the masks.
_BACKDROPS = (
    r"(no|non|not) .*|.*\b(back ?ground|soil|ground|tissue|normal|healthy|other|others|rest|none|nothing|empty"
    r"|negative|unlabell?ed|outside)\b.*"
)


def dominant_class(spec: MaskSpec, findings: Sequence[Finding]) -> int | None:
    """The class that surrounds the others or, among three or more, that of the value 0 if it fills most masks."""
    pixels, border = Counter[int](), Counter[int]()
    for finding in findings:
        pixels += count_labels(spec, finding)
        border += count_labels(spec, finding, finding.border)
    del pixels[spec.encoding.ignore_index], border[spec.encoding.ignore_index]
    for label, count in border.most_common(1):
        if count >= _SURROUNDS * border.total():
            return label
    zero = spec.encoding.labels.get(0, -1)
    return (
        zero
        if 2 * pixels[zero] > pixels.total() and (len(spec.classes) > 2 or 3 * pixels[zero] > 2 * pixels.total())
        else None
    )


def check_name_order(spec: MaskSpec, dominant: int | None) -> None:
    """Names that were given without values may lack the background, or have it in another place than the masks."""
    if dominant is None or (len(spec.classes) > 2 and spec.encoding.labels.get(0) != dominant):
        return
    name = spec.classes[dominant]
    if not (is_placeholder(name) or is_background(name) or re.fullmatch(_BACKDROPS, name_key(name))):
        values = {label: value for value, label in spec.encoding.labels.items()}
        raise DataError(
            f"--classes would give {name!r} the value {values[dominant]}, which fills most of the masks as a "
            "background does. Write each class as NAME=VALUE, or as NAME,VALUE in a file, and the background too."
        )


def choose_background(spec: MaskSpec, dominant: int | None) -> tuple[int | None, str]:
    """The background, and why. `spec.background` is the one that names or an export have settled."""
    if spec.background is not None:
        return spec.background, "as the classes are named"
    if dominant is not None:
        return dominant, "which surrounds the other classes or fills most of the masks"
    if len(spec.classes) == 2 and spec.encoding.labels.get(0) in (0, 1):
        return spec.encoding.labels[0], "which is 0 in the masks"
    return None, "since no class surrounds the others"


def parse_background(given: str, classes: Sequence[str]) -> int | None:
    found = match_names([given], [{name: index for index, name in enumerate(classes)}], "--background")
    if not found and given.lower() != "none":
        raise ConfigError(f"--background {given} is no class. Choose from {some_of(classes)}, or `none`.")
    return found.get(given)
