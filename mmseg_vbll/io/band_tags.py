"""Compare what a raster states about its bands with what the training images stated."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from mmseg_vbll.errors import DataError

T = TypeVar("T")
RGB = ["red", "green", "blue"]


@dataclass(frozen=True)
class Band:
    """A band's tags, as GDAL reads them. A stored value v stands for v × scale + offset, in `unit`.

    Attributes:
        name: its description.
        colour: the name, if that is red, green or blue, or else its colour interpretation.
        scale: None if nothing is known of a model's training images.
        bits: how many bits are stored, if they are not whole bytes.
    """

    name: str = ""
    colour: str = ""
    scale: float | None = 1.0
    offset: float = 0.0
    unit: str = ""
    bits: int | None = None

    @property
    def is_scaled(self) -> bool:
        return (self.scale, self.offset) != (1, 0)

    def as_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value != getattr(Band, key)}


def _name_key(text: str) -> str:
    """What spellings of one name share: `B02` and `b2` have one key."""
    return re.sub(r"[\W_]+|(?<!\d)0+(?=\d)", "", text.casefold())


def _commonest(things: Iterable[T]) -> T:
    return Counter(things).most_common(1)[0][0]


def bands_at(bands: Sequence[Band], numbers: Iterable[int]) -> list[Band]:
    """The bands with these numbers. A single band stands for all, as in a grey image for an RGB model."""
    return [bands[number - 1 if number <= len(bands) else 0] for number in numbers]


def is_rgb_order(bands: Sequence[Band]) -> bool:
    """Whether nothing says that the first three bands are other than red, green and blue."""
    return len(bands) < 3 or all(band.colour in ("", colour) for band, colour in zip(bands, RGB, strict=False))


def matching_bands(
    wanted: Sequence[Band], stated: Sequence[Band], numbers: list[int], source: object
) -> list[int]:
    """The numbers of the bands with the wanted names, or else colours. `numbers` are their usual places."""
    for key in ("name", "colour"):
        want, have = ([_name_key(getattr(band, key)) for band in bands] for bands in (wanted, stated))
        if not (any(want) and any(have)) or len(want) != len(numbers):
            continue
        have_at = dict(enumerate(have, start=1))
        matched = [
            have.index(name) + 1 if name and name in have and have_at.get(number) != name else number
            for name, number in zip(want, numbers, strict=True)
        ]
        fits = all(
            not name or have_at.get(number, "") in ("", name) for name, number in zip(want, matched, strict=True)
        )
        # GDAL calls any three bytes red, green and blue, also after their names were lost.
        doubtful = key == "colour" and have[:3] == RGB and any(band.name for band in wanted)
        if matched == numbers if doubtful else fits and len({*matched}) == len({*numbers}):
            return matched
        model_bands, file_bands = (
            ", ".join(getattr(band, key) or "?" for band in bands) for bands in (wanted, stated)
        )
        raise DataError(
            f"{source} has the bands {file_bands}, but the model reads {model_bands}. Correct the file's band "
            "descriptions, or give `predict` the bands that stand for the model's, in order, as --bands."
        )
    return numbers


def gains_and_shifts(wanted: Sequence[Band], stated: Sequence[Band], source: object) -> np.ndarray | None:
    """2×C. v × gain + shift is a stored value as the wanted band would store it. None if that is v."""
    columns = []
    for want, have in zip(bands_at(wanted, range(1, len(stated) + 1)), stated, strict=True):
        if want.unit and have.unit and _name_key(want.unit) != _name_key(have.unit):
            raise DataError(
                f"{source} is in {have.unit}, but the model's images were in {want.unit}. Convert it or, if these "
                "are one unit, rename it with `gdal_edit -units`."
            )
        # Values of 12 bits are often stored in 16 with no tag. Those of 2 and 4 are stretched to bytes.
        bits = {8 if band.bits in (2, 4) else band.bits for band in (want, have)}
        if len(bits) > 1 and (None not in bits or min(filter(None, bits)) < 8) and want.scale == have.scale == 1:
            raise DataError(
                f"{source} has {have.bits or 'at least 8'} bits a value, but the model's images had "
                f"{want.bits or 'at least 8'}. Bring it to their range, with `gdal_translate -scale`."
            )
        scale = want.scale or have.scale or 1
        columns.append(((have.scale or 1) / scale, (have.offset - want.offset) / scale))
    return None if np.allclose(columns, (1, 0), atol=1e-3, rtol=0) else np.array(columns).T


def usual_tags(files: Sequence[Sequence[Band]], numbers: list[int]) -> list[dict[str, Any]]:
    """LoadScaledImage's `band_tags`, from each file's bands. With no `numbers`, for grey or RGB."""
    is_picture, numbers = not numbers, numbers or [1, 2, 3]
    named = [bands for bands in files if any(band.name for band in bands)]
    sets = [frozenset(_name_key(band.name) for band in bands) for bands in named]
    usual = _commonest(sets) if sets else None
    shared = [bands for bands, names in zip(named, sets, strict=True) if names == usual]
    if len(shared) < min(max(len(named) / 2, 2), len(named)):
        # Each file has other names, such as dates.
        files, shared = [[replace(band, name="") for band in bands] for bands in files], []
    layout = bands_at(_commonest(tuple(bands) for bands in shared or files), numbers)
    if is_picture and not any(band.colour for band in layout):
        layout = [replace(band, colour=colour) for band, colour in zip(layout, RGB, strict=True)]
    rows = []
    for bands in {*map(tuple, files)}:
        with suppress(DataError):  # The caller reports such a file by its name.
            rows += [bands_at(bands, matching_bands(layout, bands, numbers, ""))]
    # If some files hold the true values, the others are converted to those.
    return [
        (band if all(other.is_scaled for other in others) else replace(band, scale=1.0, offset=0.0)).as_dict()
        for band, *others in zip(layout, *rows, strict=True)
    ]


def is_stored_alike(tags: Sequence[Mapping[str, Any]], bands: Sequence[Band], numbers: list[int]) -> bool:
    """Whether a file with these bands can be read as it is stored, by a model with these `band_tags`."""
    wanted, numbers = [Band(**band) for band in tags], numbers or [1, 2, 3]
    with suppress(DataError):
        in_order = len(bands) == 1 or matching_bands(wanted, bands, numbers, "") == numbers
        return in_order and gains_and_shifts(wanted, bands_at(bands, numbers), "") is None
    return False
