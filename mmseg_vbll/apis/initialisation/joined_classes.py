"""Match the classes of several sources by name, and their backgrounds by role."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from mmseg_vbll.apis.initialisation.sources import Source
from mmseg_vbll.apis.initialisation.splitting import SPLITS
from mmseg_vbll.datasets.public import distinct_colours
from mmseg_vbll.errors import ConfigError, DataError, format_list
from mmseg_vbll.io.annotations.class_names import match_names, name_key
from mmseg_vbll.labels.by_name import is_placeholder

_MAX_CLASSES = 255


@dataclass
class JoinedClasses:
    """`labels` has, for each source, the label of each of its classes. None is void."""

    names: list[str] = field(default_factory=list)
    palette: list[list[int]] = field(default_factory=list)
    background: int | None = None
    labels: list[list[int | None]] = field(default_factory=list)

    def add(self, name: str, colour: Sequence[int]) -> int:
        spare = (other for other in distinct_colours(len(self.names) + 1) if other not in self.palette)
        self.palette.append(next(spare) if list(colour) in self.palette else list(colour))
        self.names.append(name)
        return len(self.names) - 1

    def find(self, names: Sequence[str], source: object) -> dict[str, int]:
        return match_names(names, [{name: label for label, name in enumerate(self.names)}], source)


def _unnamed_label(joined: JoinedClasses, source: Source, name: str) -> int | None:
    """The label of an unmatched class, where it or the others have no names. None if it is simply a new class."""
    others = [other for label, other in enumerate(joined.names) if label != joined.background]
    unnamed = [other for other in others if is_placeholder(other) and other not in source.names]
    # Classes that are called after their mask values match by those.
    are_numbered = all(other.startswith("class_") for other in (name, *others))
    if are_numbered or not (is_placeholder(name) or unnamed):
        return None
    # Two sources that each have one class beside the background agree on it.
    if len(others) == len(source.names) - (source.background is not None) == 1:
        return joined.names.index(others[0])
    raise DataError(
        f"{source.path} has the classes {format_list(source.names)}, which cannot be matched by name with "
        f"{format_list(joined.names)}. Rename the classes in a model's config. Name those of plain masks with "
        "`mmseg-vbll init FOLDER --classes … --out NAMED.py`, and give that config in place of the folder."
    )


def _match(joined: JoinedClasses, source: Source, with_background: bool, fixed: bool) -> list[int | None]:
    """Add the source's new classes, and return each one's label. Its background is None if there is to be none."""
    found, labels = joined.find(source.names, source.path), list[int | None]()
    if source.background is not None and joined.background is None and with_background:
        joined.background = found.get(source.names[source.background])
    for index, (name, colour) in enumerate(zip(source.names, source.palette, strict=True)):
        label = found.get(name)
        if index != source.background:
            if label is None and joined.labels:
                label = _unnamed_label(joined, source, name)
                if label is not None and not fixed and not is_placeholder(name):
                    joined.names[label] = name
            label = joined.add(name, colour) if label is None else label
        elif label is None and with_background:
            if joined.background is None:
                joined.background = joined.add(name, colour)
            label = joined.background
        labels.append(label)
    return labels


def join_classes(sources: Sequence[Source], background: str | None, fixed: bool) -> JoinedClasses:
    """Earlier sources set the order and the spelling. `background` is the flag.

    With `fixed`, the first source is a model's, whose classes and background stay as they are.
    """
    is_named = background is not None and background.lower() != "none"
    # Whole masks with no background name everything, so the others' background is not one more thing.
    deciding = sources[:1] if fixed else [source for source in sources if source.whole(*SPLITS)]
    with_background = is_named or all(source.background is not None for source in deciding)
    joined = JoinedClasses()
    for source in sources:
        joined.labels.append(_match(joined, source, with_background, fixed))
    for source, labels in zip(sources, joined.labels, strict=True):
        if source.background is not None and labels[source.background] is None:
            # What a source leaves as background can only be a class that it does not list.
            unlisted = [label for label in range(len(joined.names)) if label not in labels]
            only = unlisted[0] if len(unlisted) == 1 else None
            labels[source.background] = only if joined.background is None else joined.background
        if len({*labels}) < len(labels):
            raise DataError(
                f"{source.path} has two classes that the other sources do not tell apart, among "
                f"{format_list(source.names)}. Rename one, or give the sources one background with --background."
            )
    if is_named:
        spellings = [
            name for source in sources for name in source.names if name_key(name) == name_key(background or "")
        ]
        if not spellings or joined.background is None:
            raise ConfigError(f"--background {background} is no class. Choose from {format_list(joined.names)}.")
        joined.background = joined.find(spellings[:1], "--background").get(spellings[0], joined.background)
        joined.names[joined.background] = spellings[0]
    elif background is not None:
        joined.background = None
    if not 2 <= len(joined.names) <= _MAX_CLASSES:
        raise DataError(f"The sources have {len(joined.names)} classes together. Label 2 to {_MAX_CLASSES}.")
    return joined
