"""How a model's images are read: which bands, which pixels hold data, and how the values are scaled."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.io.band_tags import Band, bands_at, gains_and_shifts, matching_bands
from mmseg_vbll.io.decoded_image import DecodedImage
from mmseg_vbll.io.pixel_values import (
    ValueRange,
    as_bytes,
    check_range,
    detail_range,
    float_type,
    is_deep,
    sample_of,
    usual_range,
    with_mean_where_missing,
)

Bands = Sequence[int] | None

#: Standardised values are clipped here, so that a hot pixel cannot swamp a network.
MAX_DEVIATIONS = 16.0


def _format_bands(bands: Sequence[int]) -> str:
    return " ".join(map(str, bands))


def _check_value_range(limits: ValueRange) -> None:
    if limits is not None and not (len(limits) == 2 and -np.inf < limits[0] < limits[1] < np.inf):
        raise ConfigError(f"value_range={limits} is not a range. Give the low value, and then a higher one.")


def _check_bands(name: str, bands: Bands, count: int | None = None) -> None:
    if bands is not None and not (len(bands) and all(int(band) == band > 0 for band in bands)):
        raise ConfigError(f"{name}={list(bands)} is not a list of bands. Number them from 1, as GDAL does.")
    if bands is not None and count not in (None, len(bands)):
        raise ConfigError(f"{name}={list(bands)} names {len(bands)} bands. Give {count}.")


@dataclass(frozen=True)
class Raster:
    """An image as a model takes it.

    Attributes:
        values: H×W×3 RGB bytes, or H×W×C standardised floats.
        valid: H×W, false where there is no data. None if every pixel holds some.
    """

    values: np.ndarray
    valid: np.ndarray | None = None

    @property
    def size(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    def part(self, rows: slice, columns: slice) -> "Raster":
        return Raster(self.values[rows, columns], None if self.valid is None else self.valid[rows, columns])


@dataclass(frozen=True)
class UnitConversion:
    """Takes a file's values to those that a training image would store: v × gain + shift, for each band."""

    gain: np.ndarray
    shift: np.ndarray
    to_bytes: bool = False

    def __call__(self, values: np.ndarray) -> np.ndarray:
        dtype = float_type(values)
        # A no-data value may be the largest that a float can hold.
        with np.errstate(over="ignore", invalid="ignore"):
            values = np.atleast_3d(values) * self.gain.astype(dtype) + self.shift.astype(dtype)
            return values.round().clip(0, 255).astype(np.uint8) if self.to_bytes else values


@dataclass(frozen=True)
class ImageFormat:
    """With `mean` and `std`, each band is standardised. Without them, an image becomes 8-bit RGB.

    The fields are LoadScaledImage's arguments, but for the last two.

    Attributes:
        dimmest: how bright the dimmest training image was. Images far below it are refused. None refuses none.
        as_stored: whether the user gave the range of the files' stored values, so that no tag may change them.
    """

    value_range: ValueRange = None
    bands: Bands = None
    band_count: int | None = None
    mean: Sequence[float] = ()
    std: Sequence[float] = ()
    picture_bands: Bands = None
    no_data: float | None = None
    band_tags: Sequence[Mapping[str, Any]] | None = None
    dimmest: float | None = None
    as_stored: bool = False

    def __post_init__(self) -> None:
        if not all(
            isinstance(tags, Mapping) and tags.keys() <= vars(Band()).keys() for tags in self.band_tags or ()
        ):
            raise ConfigError(
                f"band_tags={self.band_tags} needs a dict for each band, of {', '.join(vars(Band()))}."
            )
        _check_value_range(self.value_range)
        _check_bands("bands", self.bands, len(self.mean) or None)
        _check_bands("picture_bands", self.picture_bands, 3)
        if len(self.mean) != len(self.std) or not all(0 < value < np.inf for value in self.std):
            raise ConfigError(f"std={self.std} does not go with mean={self.mean}. Give a positive one for each.")
        if self.mean and self.value_range:
            raise ConfigError("This model scales each band by its `mean` and `std`. Leave out the value range.")
        if self.picture_bands and not self.mean:
            raise ConfigError("This model takes grey or RGB, which is also its picture. Choose that with --bands.")
        if not set(self.picture_bands or ()) <= set(self.band_numbers):
            raise ConfigError(
                f"picture_bands={self.picture_bands} has a band that the model does not read. "
                f"Choose from {_format_bands(self.band_numbers)}."
            )

    @property
    def band_numbers(self) -> list[int]:
        """The bands that are standardised, counted from 1."""
        return list(self.bands or range(1, len(self.mean) + 1))

    @property
    def picture_channels(self) -> list[int]:
        """Which of the standardised channels are shown as red, green and blue."""
        if self.picture_bands:
            return [self.band_numbers.index(band) for band in self.picture_bands]
        return [min(channel, len(self.mean) - 1) for channel in range(3)]

    @property
    def _trained_bands(self) -> list[Band]:
        return [Band(**tags) for tags in self.band_tags or ()]

    def changed(
        self,
        value_range: ValueRange = None,
        bands: Bands = None,
        picture_bands: Bands = None,
        no_data: float | None = None,
    ) -> "ImageFormat":
        """With those of `predict`'s options that are given. Other `bands` take the places of the config's."""
        _check_bands("bands", bands, len(self.mean) or None)
        if bands and not self.mean and len(bands) not in (1, 3):
            raise ConfigError(f"The model takes grey or RGB, not {len(bands)} bands. Give --bands one or three.")
        if bands and self.mean:
            picture_bands = picture_bands or [bands[channel] for channel in self.picture_channels]
        unnamed = [{**tags, "name": "", "colour": ""} for tags in self.band_tags or ()]
        return dataclasses.replace(
            self,
            value_range=self.value_range if value_range is None else value_range,
            bands=bands or self.bands,
            band_count=None if bands else self.band_count,
            picture_bands=picture_bands or self.picture_bands,
            no_data=self.no_data if no_data is None else no_data,
            band_tags=unnamed if bands and unnamed else self.band_tags,
            as_stored=self.as_stored or value_range is not None,
        )

    def numbers_in(self, file: DecodedImage, source: object) -> list[int]:
        """Which of a file's bands the model reads, in its order. Empty for grey or RGB as it is stored."""
        wanted, usual = self._trained_bands, self.band_numbers or [1, 2, 3]
        is_grey = file.palette is not None or (file.band_count == 1 and not self.band_numbers)
        numbers = usual if is_grey else matching_bands(wanted, file.bands, usual, source)
        all_named = wanted and file.bands and all(band.name for band in (*wanted, *bands_at(file.bands, numbers)))
        # Bands that are found by name may lie among any others.
        if is_grey or not all_named or max(numbers) > len(file.bands):
            self._check_band_count(file, source)
        return self.band_numbers if numbers == usual and (self.band_numbers or file.band_count <= 3) else numbers

    def _check_band_count(self, file: DecodedImage, source: object) -> None:
        counts = (file.band_count, file.band_count + (file.alpha is not None))
        expected = self.band_count or (None if self.bands else len(self.mean))
        has_bands = f"{source} has {file.band_count + file.alpha_is_band} bands"
        if expected and expected not in counts:
            raise DataError(
                f"{has_bands}, but the model's images have {expected}. "
                f"Say with --bands which of them stand for its bands {_format_bands(self.band_numbers)}."
            )
        if self.bands and max(self.bands) > counts[1]:
            raise DataError(f"{has_bands}, and so no band {max(self.bands)}. Choose others with --bands.")
        if not (self.bands or self.mean) and file.band_count not in (1, 3):
            raise DataError(
                f"{has_bands}, but the model takes grey or RGB. Choose one or three with --bands, or "
                "LoadScaledImage's `bands`. `mmseg-vbll init` writes a model that takes them all."
            )

    def chosen_bands(self, file: DecodedImage, numbers: Sequence[int]) -> tuple[np.ndarray, np.ndarray | None]:
        """The stored values of these bands, or with no `numbers` of all but alpha, and which pixels hold data."""
        values = file.values if file.palette is None else file.palette[file.values]
        if numbers:
            if file.alpha is not None and file.band_count + 1 in numbers:
                values = np.dstack([values, file.alpha])
            values = np.atleast_3d(values)[..., [number - 1 for number in numbers]]
        if file.bands and (bits := file.bands[0].bits) in (2, 4) and file.palette is None:
            values = values * np.uint8(255 // (2**bits - 1))
        return values, file.with_data(numbers, self.no_data)

    @property
    def _mean_and_std(self) -> tuple[np.ndarray, np.ndarray]:
        """Those of the training images, in their stored units. A range counts as six deviations."""
        low, high = self.value_range or (0, 255)
        return np.array(self.mean or (low + high) / 2), np.array(self.std or (high - low) / 6)

    def unit_conversion(
        self,
        file: DecodedImage,
        numbers: Sequence[int],
        values: np.ndarray,
        valid: np.ndarray | None,
        source: object,
    ) -> UnitConversion | None:
        """What the file's scale and offset ask for, if anything. `values` may be a sample of `chosen_bands`."""
        if self.as_stored or not (self.band_tags and file.bands) or file.palette is not None:
            return None
        wanted, stated = self._trained_bands, bands_at(file.bands, numbers or range(1, file.band_count + 1))
        is_scaled, was_scaled = (any(band.is_scaled for band in bands) for bands in (stated, wanted))
        gain_and_shift = gains_and_shifts(wanted, stated, source)
        is_photo = values.dtype == np.uint8 and not (self.mean or is_scaled)
        if gain_and_shift is None or is_photo or not (stored := sample_of(values, valid)).size:
            return None
        (gain, shift), (mean, std) = gain_and_shift, self._mean_and_std
        converted = stored * gain + shift
        stored_misfit, converted_misfit = (
            np.mean(np.abs(np.median(x, 0) - mean) / std) for x in (stored, converted)
        )
        # No tag means scale 1 and offset 0, unless the tags were lost on the way. The values may show that.
        if wanted[0].scale is None:
            # The model learned stored values, under tags that nobody recorded.
            convert, keep = False, stored_misfit < max(1, 3 * converted_misfit)
        elif is_scaled != was_scaled and np.abs(np.log(np.abs(gain))).min() > np.log(30):
            # Counts with a scale of 0.0001 and counts with none: their size tells, but not their offset.
            sizes = [np.abs(x).mean() + 1e-30 for x in (stored, converted, np.abs(mean) + std)]
            stored_gap, converted_gap = np.abs(np.log(np.divide(sizes[:2], sizes[2])))
            convert, keep = converted_gap < stored_gap, not shift.any()
        else:
            convert, keep = is_scaled or converted_misfit < max(1, 3 * stored_misfit), False
        if convert:
            dark, bright = usual_range(converted)
            to_bytes = not (self.mean or self.value_range) and dark > -32 and 2 < bright < 288
            return UnitConversion(gain, shift, to_bytes)
        if keep:
            return None
        file_tags, model_tags = (
            f"scale {band.scale:g} and offset {band.offset:g}" if band.is_scaled else "no scale or offset"
            for band in (stated[0], dataclasses.replace(wanted[0], scale=wanted[0].scale or 1))
        )
        raise DataError(
            f"{source} has {file_tags}, the model has {model_tags} for its images, and its values do not show "
            "which is right. Store it as they were, or tag it in their units: `gdal_edit -scale S -offset O`."
        )

    def values_as_trained(self, file: DecodedImage, source: object) -> tuple[np.ndarray, np.ndarray | None]:
        """The model's bands as a training image would store them, and which pixels hold data."""
        numbers = self.numbers_in(file, source)
        values, valid = self.chosen_bands(file, numbers)
        conversion = self.unit_conversion(file, numbers, values, valid, source)
        return conversion(values) if conversion else values, valid

    def is_faint(self, detail: tuple[float, float] | None) -> bool:
        """Whether an image with this `detail_range` looks like one in smaller units, such as 12 bits for 16."""
        mean, std = self._mean_and_std
        if detail is None or self.as_stored or not (self.mean or self.value_range):
            return False
        # A dim exposure keeps the camera's black level, and other units scale that too.
        low, high = self.value_range or (0, 0)
        is_dim = low > high / 500 and abs(detail[0] - low) < low / 4
        return not is_dim and 8 * max(map(abs, detail)) < (np.abs(mean) + 3 * std).max()

    def faint_problem(self, source: object) -> str:
        fix = "" if self.mean else ", or give the values that are black and white as --value-range"
        return (
            f"The picture in {source} lies in under an eighth of the model's range, as if it were in other units. "
            f"Save it in the units of the training images{fix}."
        )

    def _check_units(self, values: np.ndarray, valid: np.ndarray | None, source: object) -> None:
        sample, mean, std = sample_of(values, valid), np.array(self.mean), np.array(self.std)
        most = sample.max(initial=0)
        is_fractions = values.dtype.kind == "f" and 0 < most <= 2 and mean.min() > 20
        clipped = np.count_nonzero(np.abs(sample - mean) > MAX_DEVIATIONS * std)
        if is_fractions or (values.dtype == np.uint8 and mean.min() > 255) or 2 * clipped > sample.size:
            raise DataError(
                f"{source} holds {values.dtype} values from {sample.min(initial=most):g} to {most:g}, but the "
                f"model's bands have means of {mean.min():g} to {mean.max():g}. Save it in the units of the "
                "training images or, if a value means no data, give that as --no-data."
            )

    def scaled(self, values: np.ndarray) -> np.ndarray:
        """Each pixel of `chosen_bands` as the model takes it, with no check and no regard to no-data."""
        if not self.mean:
            return as_bytes(values, self.value_range)
        dtype = float_type(values)
        with np.errstate(over="ignore", invalid="ignore"):
            scaled = np.subtract(values, np.array(self.mean, dtype), dtype=dtype, order="C")
            scaled /= np.array(self.std, dtype)
        return scaled.clip(-MAX_DEVIATIONS, MAX_DEVIATIONS, out=scaled).astype(np.float32, copy=False)

    def convert(self, values: np.ndarray, valid: np.ndarray | None, source: object) -> np.ndarray:
        """`scaled`, after a check that the values suit, and with the image's mean where there is no data."""
        if self.dimmest is not None and (self.mean or is_deep(values)):
            detail = detail_range(sample_of(values, valid))
            if detail and self.is_faint(detail) and 3 * max(map(abs, detail)) < self.dimmest:
                raise DataError(self.faint_problem(f"{source}, from {detail[0]:g} to {detail[1]:g},"))
        if self.mean:
            self._check_units(values, valid, source)
        elif values.shape[2:] not in ((), (1,), (3,)):
            raise ConfigError(f"bands={self.bands} are neither grey nor RGB. Give each a `mean` and a `std`.")
        elif is_deep(values):
            check_range(values, valid, self.value_range, source)
        return with_mean_where_missing(self.scaled(values), valid)

    def read(self, file: DecodedImage, source: object) -> Raster:
        """Raises DataError, naming `source`, if its bands or its values do not suit."""
        values, valid = self.values_as_trained(file, source)
        values = self.convert(values, valid, source)
        return Raster(~values if file.inverted and not self.mean else values, valid)

    def picture(self, raster: Raster, sample: np.ndarray | None = None) -> np.ndarray:
        """H×W×3 RGB bytes. For a part of an image, give the P×C `sample` of the whole, so that the parts match."""
        if not self.mean:
            return raster.values
        sample = sample_of(raster.values, raster.valid) if sample is None else sample
        # Each band spans the image's own values, but at least one deviation, or still water would show as noise.
        low, high = (
            np.quantile(sample[:, self.picture_channels], [0.005, 0.995], axis=0) if len(sample) else (0, 0)
        )
        shades = raster.values[..., self.picture_channels] - np.float32((low + high) / 2)
        shades = shades * np.float32(255 / np.maximum(high - low, 1)) + 128
        return np.ascontiguousarray(shades.clip(0, 255, out=shades), np.uint8)
