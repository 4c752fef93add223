"""How a model's images are read: which bands, which pixels hold data, and how the values are scaled."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.files.decoded import Decoded
from mmseg_vbll.files.decoding import decode
from mmseg_vbll.files.images import (
    ValueRange,
    as_bytes,
    check_value_range,
    sample_of,
    to_rgb,
    with_mean_where_missing,
)

Bands = Sequence[int] | None

#: Standardised values are clipped here, so that a hot pixel cannot swamp a network.
MAX_DEVIATIONS = 16.0
# A picture spans this many standard deviations on each side of the mean.
_PICTURE_DEVIATIONS = 2.5


def _listed(bands: Sequence[int]) -> str:
    return " ".join(map(str, bands))


def check_bands(name: str, bands: Bands, count: int | None = None) -> None:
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
class ImageFormat:
    """With `mean` and `std`, each band is standardised. Without them, an image becomes 8-bit RGB.

    The fields are LoadScaledImage's arguments.
    """

    value_range: ValueRange = None
    bands: Bands = None
    band_count: int | None = None
    mean: Sequence[float] = ()
    std: Sequence[float] = ()
    picture_bands: Bands = None
    no_data: float | None = None

    def __post_init__(self) -> None:
        check_value_range(self.value_range)
        check_bands("bands", self.bands, len(self.mean) or None)
        check_bands("picture_bands", self.picture_bands, 3)
        if len(self.mean) != len(self.std) or not all(0 < value < np.inf for value in self.std):
            raise ConfigError(f"std={self.std} does not go with mean={self.mean}. Give a positive one for each.")
        if self.mean and self.value_range:
            raise ConfigError("This model scales each band by its `mean` and `std`. Leave out the value range.")
        if self.picture_bands and not self.mean:
            raise ConfigError("This model takes grey or RGB, which is also its picture. Choose that with --bands.")
        if not set(self.picture_bands or ()) <= set(self.band_numbers):
            raise ConfigError(
                f"picture_bands={self.picture_bands} has a band that the model does not read. "
                f"Choose from {_listed(self.band_numbers)}."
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

    def changed(
        self,
        value_range: ValueRange = None,
        bands: Bands = None,
        picture_bands: Bands = None,
        no_data: float | None = None,
    ) -> "ImageFormat":
        """With those of `predict`'s options that are given. Other `bands` take the places of the config's."""
        check_bands("bands", bands, len(self.mean) or None)
        if bands and not self.mean and len(bands) not in (1, 3):
            raise ConfigError(f"The model takes grey or RGB, not {len(bands)} bands. Give --bands one or three.")
        if bands and self.mean:
            picture_bands = picture_bands or [bands[channel] for channel in self.picture_channels]
        return dataclasses.replace(
            self,
            value_range=self.value_range if value_range is None else value_range,
            bands=bands or self.bands,
            band_count=None if bands else self.band_count,
            picture_bands=picture_bands or self.picture_bands,
            no_data=self.no_data if no_data is None else no_data,
        )

    def check_band_count(self, file: Decoded, source: object) -> None:
        counts = (file.band_count, file.band_count + (file.alpha is not None))
        expected = self.band_count or (None if self.bands else len(self.mean))
        found = f"{source} has {file.band_count + file.alpha_is_band} bands"
        if expected and expected not in counts:
            raise DataError(
                f"{found}, but the model's images have {expected}. "
                f"Say with --bands which of them stand for its bands {_listed(self.band_numbers)}."
            )
        if self.bands and max(self.bands) > counts[1]:
            raise DataError(f"{found}, and so no band {max(self.bands)}. Choose others with --bands.")
        if not (self.bands or self.mean) and file.band_count not in (1, 3):
            raise DataError(
                f"{found}, but the model takes grey or RGB. Choose one or three with --bands, or "
                "LoadScaledImage's `bands`. `mmseg-vbll init` writes a model that takes them all."
            )

    def chosen_bands(self, file: Decoded, numbers: Sequence[int]) -> tuple[np.ndarray, np.ndarray | None]:
        """The stored values of these bands, or with no `numbers` of all but alpha, and which pixels hold data."""
        values = file.values if file.palette is None else file.palette[file.values]
        takes_alpha = file.alpha is not None and file.band_count + 1 in numbers
        if numbers:
            values = np.dstack([values, file.alpha]) if takes_alpha and file.alpha is not None else values
            values = np.atleast_3d(values)[..., [number - 1 for number in numbers]]
        missing = [] if file.valid is None else [~file.valid]
        # In a photograph, transparency is dropped. In an orthophoto it marks where no picture was taken.
        if file.alpha is not None and file.georeferenced and not (takes_alpha or file.alpha_is_band):
            missing.append(file.alpha == 0)
        if values.dtype.kind == "f":
            missing.append(~np.isfinite(np.atleast_3d(values)).all(2))
        if (no_data := file.no_data if self.no_data is None else self.no_data) is not None:
            with np.errstate(over="ignore"):
                marked = np.atleast_3d(values if file.palette is None else file.values) == float(no_data)
            # One band of a real pixel may well be 0, or a saturated byte.
            missing.append(marked.all(2) if no_data == 0 or values.itemsize == 1 else marked.any(2))
        valid = ~np.logical_or.reduce(missing) if missing else None
        return values, None if valid is None or valid.all() else valid

    def _check_units(self, values: np.ndarray, valid: np.ndarray | None, source: object) -> None:
        sample, mean, std = sample_of(values, valid), np.array(self.mean), np.array(self.std)
        most = sample.max(initial=0)
        shares = values.dtype.kind == "f" and 0 < most <= 2 and mean.min() > 20
        clipped = np.count_nonzero(np.abs(sample - mean) > MAX_DEVIATIONS * std)
        if shares or (values.dtype == np.uint8 and mean.min() > 255) or 2 * clipped > sample.size:
            raise DataError(
                f"{source} holds {values.dtype} values from {sample.min(initial=most):g} to {most:g}, but the "
                f"model's bands have means of {mean.min():g} to {mean.max():g}. Save it in the units of the "
                "training images or, if a value means no data, give that as --no-data."
            )

    def scaled(self, values: np.ndarray) -> np.ndarray:
        """Each pixel of `chosen_bands` as the model takes it, with no check and no regard to no-data."""
        if not self.mean:
            return as_bytes(values, self.value_range)
        kind = np.float32 if values.itemsize <= 4 else float
        with np.errstate(over="ignore", invalid="ignore"):
            scaled = np.subtract(values, np.array(self.mean, kind), dtype=kind, order="C")
            scaled /= np.array(self.std, kind)
        return scaled.clip(-MAX_DEVIATIONS, MAX_DEVIATIONS, out=scaled).astype(np.float32, copy=False)

    def convert(self, values: np.ndarray, valid: np.ndarray | None, source: object) -> np.ndarray:
        """`scaled`, after a check that the values suit, and with the image's mean where there is no data."""
        if not self.mean:
            if values.shape[2:] not in ((), (1,), (3,)):
                raise ConfigError(f"bands={self.bands} are neither grey nor RGB. Give each a `mean` and a `std`.")
            return to_rgb(values, self.value_range, source, valid)
        self._check_units(values, valid, source)
        return with_mean_where_missing(self.scaled(values), valid)

    def read(self, file: Decoded, source: object) -> Raster:
        """Raises DataError, naming `source`, if its bands or its values do not suit."""
        self.check_band_count(file, source)
        values, valid = self.chosen_bands(file, self.band_numbers)
        values = self.convert(values, valid, source)
        return Raster(~values if file.inverted and not self.mean else values, valid)

    def picture(self, raster: Raster) -> np.ndarray:
        """H×W×3 RGB bytes."""
        if not self.mean:
            return raster.values
        shades = raster.values[..., self.picture_channels] * np.float32(127.5 / _PICTURE_DEVIATIONS) + 128
        return np.ascontiguousarray(shades.clip(0, 255, out=shades), np.uint8)


def read_image(path: str | Path, value_range: ValueRange = None) -> np.ndarray:
    """Upright H×W×3 RGB bytes. Transparency is dropped."""
    return ImageFormat(value_range).read(decode(path), path).values
