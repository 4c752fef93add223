"""The name and the colour under which a labelling tool shows each class."""

from collections.abc import Sequence
from dataclasses import dataclass

from mmseg_vbll.errors import ConfigError
from mmseg_vbll.io.annotations.class_files import first_bad_name
from mmseg_vbll.io.annotations.drawing import VOID
from mmseg_vbll.io.annotations.names import BACKGROUND, IGNORED, is_background, tidy
from mmseg_vbll.io.annotations.voc import VOID_COLOUR, voc_colour

Colour = tuple[int, ...]


def _distinct_colours(names: Sequence[str], palette: Sequence[Sequence[int]]) -> list[Colour]:
    """The palette, with another colour for each class that a mask could not tell from the others."""
    given = [tuple(map(int, colour)) for colour in palette]
    # A dark grey would be read as an index, and CVAT keeps black for the background.
    taken = {VOID_COLOUR, *((index,) * 3 for index in range(len(names) + 1))}
    spare = (colour for colour in map(voc_colour, range(1024)) if colour not in taken and colour not in given)
    colours = []
    for index, name in enumerate(names):
        own = given[index] if index < len(given) else VOID_COLOUR
        black_background = (index, name, own) == (0, BACKGROUND, (0, 0, 0))
        colours.append(own if black_background or own not in taken else next(spare))
        taken.add(colours[-1])
    return colours


@dataclass(frozen=True)
class Legend:
    """`names` and `colours` have an entry for each class. The background is `background`, whatever its name."""

    names: list[str]
    colours: list[Colour]

    @classmethod
    def of(cls, classes: Sequence[str], palette: Sequence[Sequence[int]], background: int | None) -> "Legend":
        if not 0 < len(classes) < VOID:
            raise ConfigError(f"The model has {len(classes)} classes, and drafts can hold 1 to {VOID - 1}.")
        names = [BACKGROUND if is_background(name) else tidy(name) for name in classes]
        if background is not None:
            names[background] = BACKGROUND
        if (bad := first_bad_name([IGNORED, *names])) is not None:
            raise ConfigError(
                f"The class name {bad!r} is empty, repeated or unprintable, so a labelling tool could not tell "
                "the classes apart. Rename it in the config, and predict again."
            )
        return cls(names, _distinct_colours(names, palette))

    @property
    def background(self) -> int | None:
        return self.names.index(BACKGROUND) if BACKGROUND in self.names else None

    @property
    def entries(self) -> dict[int, tuple[str, Colour]]:
        """The name and colour of each label, void last."""
        return dict(enumerate(zip(self.names, self.colours, strict=True))) | {VOID: (IGNORED, VOID_COLOUR)}
