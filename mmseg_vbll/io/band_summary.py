"""Summarise an image's bands, for the checks and for the statistics that `init` writes."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.band_tags import Band, is_rgb_order
from mmseg_vbll.io.decoded_image import DecodedImage
from mmseg_vbll.io.image_format import ImageFormat
from mmseg_vbll.io.pixel_values import detail_range, is_deep, sample_of, usual_range


@dataclass(frozen=True)
class BandSummary:
    """An image's bands, and the statistics of its pixels that hold data.

    Attributes:
        count: how many bands the file has, without alpha.
        tags: what it states about them.
        is_picture: whether they are just grey or RGB.
        has_alpha: whether it has an alpha channel.
        alpha_is_band: whether that holds measurements.
        georeferenced: whether it says where it lies.
        pixels: how many hold data.
        missing: how many do not.
        deep_range: for more than 8 bits, the 0.1% and 99.9% quantiles of the chosen bands together.
        moments: 2×C, the mean and the variance of each chosen band, without its outliers. None for a plain
            8-bit picture, which needs none.
        detail: likewise, their `detail_range`.
    """

    count: int
    tags: tuple[Band, ...]
    is_picture: bool
    has_alpha: bool
    alpha_is_band: bool
    georeferenced: bool
    pixels: int
    missing: int
    deep_range: tuple[float, float] | None = None
    moments: np.ndarray | None = None
    detail: tuple[float, float] | None = None


def summarise_bands(file: DecodedImage, image_format: ImageFormat) -> tuple[BandSummary, np.ndarray | None]:
    """The summary, and which pixels hold data. With `band_tags`, the values are converted first."""
    count, has_alpha = file.band_count, file.alpha is not None
    # The caller reports a band that the file lacks.
    numbers = [number for number in image_format.band_numbers if number <= count + has_alpha]
    if not (numbers or (file.is_picture and not file.alpha_is_band and is_rgb_order(file.bands))):
        numbers = list(range(1, count + file.alpha_is_band + 1))
    values, valid = image_format.chosen_bands(file, numbers)
    if image_format.band_tags:
        with suppress(DataError):
            values, valid = image_format.values_as_trained(file, "")
    missing = 0 if valid is None else valid.size - int(np.count_nonzero(valid))
    deep_range = moments = detail = None
    if (numbers or is_deep(values)) and (sample := sample_of(values, valid)).size:
        low, high = usual_range(sample).tolist()
        deep_range = (low, high) if is_deep(values) else None
        detail = detail_range(sample) if deep_range else None
        sample = sample.clip(*usual_range(sample, axis=0))
        moments = np.array([sample.mean(0), sample.var(0)])
    summary = BandSummary(
        count=count,
        tags=file.bands,
        is_picture=file.is_picture,
        has_alpha=has_alpha,
        alpha_is_band=file.alpha_is_band,
        georeferenced=file.georeferenced,
        pixels=values.shape[0] * values.shape[1] - missing,
        missing=missing,
        deep_range=deep_range,
        moments=moments,
        detail=detail,
    )
    return summary, valid
