"""Choose how `init`'s config reads images: the bands, their statistics and the value range."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mmseg_vbll.apis.initialisation.options import InitOptions
from mmseg_vbll.datasets.scan import PairStats
from mmseg_vbll.errors import ConfigError, DataError, format_list
from mmseg_vbll.io.band_summary import BandSummary, summarise_bands
from mmseg_vbll.io.band_tags import RGB, Band, is_rgb_order, is_stored_alike, usual_tags
from mmseg_vbll.io.decoding import decode
from mmseg_vbll.io.image_format import Bands, ImageFormat

Summaries = dict[Path, BandSummary]

# OpenCV 5 resizes no more channels than this.
MAX_RESIZED_BANDS = 128
_USUAL_NO_DATA = -9999


def _summaries(scanned: Sequence[PairStats]) -> Summaries:
    return {stats.pair.image: stats.bands for stats in scanned if stats.bands}


def _deep_ranges(images: Summaries, may_hide_no_data: bool) -> list[tuple[float, float]]:
    """Return the range of each image of over 8 bits. Refuses images that cannot share one scaling."""
    ranges = {image: bands.deep_range for image, bands in images.items() if bands.deep_range}
    for image, (low, _) in ranges.items():
        if may_hide_no_data and low <= _USUAL_NO_DATA:
            raise DataError(
                f"{image} holds {low:g}, which may mean no data. If so, give it as --no-data={low!r}; "
                "if not, give the real --value-range, or --no-data nan."
            )
    highs = [high for _, high in ranges.values()]
    if any(0 < high < 1 for high in highs) and max(highs) >= 255:
        names = format_list(image for image, (_, high) in ranges.items() if high <= 1)
        raise DataError(
            f"{names} run from 0 to 1, and other images to {max(highs):g}. Save them all on one scale."
        )
    return list(ranges.values())


def _takes_alpha(images: Summaries, chosen: Bands) -> bool:
    """Over water or snow, a band that its file calls alpha looks like transparency, so one image decides."""
    wanted = any(summary.alpha_is_band or summary.count + 1 in (chosen or ()) for summary in images.values())
    return wanted and all(summary.has_alpha or summary.count > 3 for summary in images.values())


def _band_count(images: Summaries, chosen: Bands) -> int:
    """Return the number of bands, which every image must have."""
    alpha = _takes_alpha(images, chosen)
    counts = {image: summary.count + (alpha and summary.has_alpha) for image, summary in images.items()}
    count = Counter(counts.values()).most_common(1)[0][0]
    if odd := [image for image in images if counts[image] != count]:
        raise DataError(
            f"Most images have {count} bands, but {odd[0]} has {counts[odd[0]]}. "
            f"Give these the same bands, or remove them: {format_list(odd)}."
        )
    if chosen and max(chosen) > count:
        raise ConfigError(f"The images have {count} bands, and so no band {max(chosen)}. Correct --bands.")
    return count


def _statistics(images: Summaries, bands: int) -> tuple[list[float], list[float]]:
    """Each band's mean and standard deviation, over all the images' pixels."""
    weights, moments = [], []
    for summary in images.values():
        if summary.moments is not None and summary.moments.shape[1] >= bands:
            weights.append(summary.pixels)
            moments.append(summary.moments[:, :bands])
    if not moments:
        raise DataError(f"No training image has data in all {bands} bands. Check them, and --no-data.")
    means, variances = np.stack(moments, 1)
    mean = np.average(means, 0, weights)
    std = np.sqrt(np.average(variances + (means - mean) ** 2, 0, weights))
    # A constant band says nothing, and any scale will do for it.
    std = np.where(std > 1e-7 * np.abs(mean), std, 1)
    return [float(f"{value:.7g}") for value in mean], [float(f"{value:.5g}") for value in std]


def _named_colours(tags: Sequence[Mapping[str, Any]], numbers: Sequence[int]) -> list[int] | None:
    """Return the numbers of the red, green and blue bands, if the tags name all three."""
    # GDAL calls any first three bytes RGB, so a name counts for more.
    by_name = {
        band.get(key, "").lower(): number
        for key in ("colour", "name")
        for number, band in zip(numbers, tags, strict=True)
    }
    colours = [by_name[colour] for colour in RGB if colour in by_name]
    return colours if len({*colours}) == 3 else None


def _format_for(images: Summaries, trained: Summaries, options: InitOptions) -> ImageFormat:
    """Grey and RGB stay pictures, as do one or three bands with a value range. Other bands are standardised."""
    asked, picture_bands = options.image_format, options.picture_bands
    if asked.value_range or not images:
        return replace(asked, picture_bands=picture_bands if images else None)
    ranges = _deep_ranges(images, asked.no_data is None)
    # Three bytes a pixel are colours, whatever a file calls them.
    pictures = [
        summary.is_picture or (summary.count == 3 and not summary.deep_range) for summary in images.values()
    ]
    in_order = 2 * sum(is_rgb_order(summary.tags) for summary in trained.values()) >= len(trained)
    if not asked.bands and all(pictures) and in_order and not _takes_alpha(images, None):
        ends = [float(f"{end:.6g}") for pair in ranges for end in pair]
        value_range = (min(ends), max(ends) if max(ends) > min(ends) else max(ends) + 1) if ends else None
        return replace(asked, value_range=value_range, picture_bands=picture_bands)

    count = _band_count(images, asked.bands)
    numbers = list(asked.bands or range(1, count + 1))
    if len(numbers) > MAX_RESIZED_BANDS and options.scale != 1:
        raise ConfigError(f"OpenCV cannot resize {len(numbers)} bands. Leave out --scale, or choose --bands.")
    mean, std = _statistics(trained, len(numbers))
    shown = picture_bands or [numbers[min(index, len(numbers) - 1)] for index in range(3)]
    chosen: dict[str, Any] = dict(bands=numbers, band_count=count) if asked.bands else {}
    return ImageFormat(mean=mean, std=std, picture_bands=list(shown), no_data=asked.no_data, **chosen)


def _with_tags(image_format: ImageFormat, trained: Summaries, picture_bands: Bands) -> ImageFormat:
    """Add the training images' usual tags. Pictures show the bands that those call red, green and blue."""
    tags = usual_tags([summary.tags for summary in trained.values()], image_format.band_numbers)
    named = _named_colours(tags, image_format.band_numbers) if image_format.mean else None
    shown = picture_bands or named or image_format.picture_bands
    return replace(image_format, band_tags=tags, picture_bands=shown and list(shown))


def choose_image_format(
    usable: Sequence[PairStats], train: Sequence[PairStats], options: InitOptions
) -> ImageFormat:
    """Choose a format that suits all `usable` images, with the statistics of those in `train`."""
    images = _summaries(usable)
    trained = _summaries(train) or dict(images)
    if all(summary.tags == (Band(),) for summary in images.values()):
        return _format_for(images, trained, options)

    count = Counter(summary.count + summary.alpha_is_band for summary in trained.values()).most_common(1)[0][0]
    numbers = list(options.bands or range(1, count + 1))
    tags = usual_tags([summary.tags for summary in trained.values()], numbers)
    # Images that state another scale, offset or order of bands than most are converted, and measured again.
    if unlike := [image for image, summary in images.items() if not is_stored_alike(tags, summary.tags, numbers)]:
        alike = {image: summary for image, summary in trained.items() if image not in unlike} or trained
        converter = _with_tags(_format_for(alike, alike, options), trained, options.picture_bands)
        for image in unlike:
            file = decode(image)
            converter.values_as_trained(file, image)  # Raises DataError if the file cannot be converted.
            images[image] = summarise_bands(file, converter)[0]
    image_format = _format_for(images, {image: images[image] for image in trained}, options)
    return _with_tags(image_format, trained, options.picture_bands)


def summarise_format(image_format: ImageFormat) -> dict[str, str]:
    """Describe the choices by subject, with the flags that change them."""
    lines = {}
    if image_format.value_range:
        low, high = image_format.value_range
        lines["range"] = f"in images of more than 8 bits, {low:g} is black and {high:g} white (--value-range)"
    if image_format.mean:
        numbers, shown = image_format.band_numbers, " ".join(map(str, image_format.picture_bands or ()))
        listed = " ".join(map(str, numbers))
        used = f"{listed} of {image_format.band_count}" if image_format.bands else f"all {len(numbers)}"
        lines["bands"] = f"{used} (--bands), each standardised. Pictures show {shown} (--picture-bands)"
    bands = (Band(**tags) for tags in image_format.band_tags or ())
    if band := next((band for band in bands if band.is_scaled), None):
        lines["values"] = f"stored with scale {band.scale:g} and offset {band.offset:g}. Other tags are converted"
    if image_format.no_data is not None:
        lines["no data"] = f"{image_format.no_data:g} (--no-data)"
    return lines
