"""Choose how `init`'s config reads images: the bands, their statistics, and what depends on their number."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmseg_vbll.apis.initialisation.source import Code
from mmseg_vbll.datasets.survey import PairStats
from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.io.band_summary import BandSummary, summarise_bands
from mmseg_vbll.io.band_tags import RGB, Band, is_rgb_order, is_stored_alike, usual_tags
from mmseg_vbll.io.decoding import decode
from mmseg_vbll.io.image_format import Bands, ImageFormat
from mmseg_vbll.labels.problems import format_list

Summaries = Mapping[Path, BandSummary]

# OpenCV 5 resizes no more channels than this.
_MOST_RESIZED_BANDS = 128
_USUAL_NO_DATA = -9999


def _summaries(findings: Sequence[PairStats]) -> Summaries:
    return {finding.pair.image: finding.bands for finding in findings if finding.bands and not finding.problems}


def _deep_ranges(images: Summaries, may_hide_no_data: bool) -> list[tuple[float, float]]:
    """Refuse images that cannot share one scaling."""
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
    wanted = any(own.alpha_is_band or own.count + 1 in (chosen or ()) for own in images.values())
    return wanted and all(own.has_alpha or own.count > 3 for own in images.values())


def _band_count(images: Summaries, chosen: Bands) -> int:
    alpha = _takes_alpha(images, chosen)
    counts = {image: own.count + (alpha and own.has_alpha) for image, own in images.items()}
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
    found = [own for own in images.values() if own.moments is not None and own.moments.shape[1] >= bands]
    if not found:
        raise DataError(f"No training image has data in all {bands} bands. Check them, and --no-data.")
    weights, (means, variances) = (
        [own.pixels for own in found],
        np.stack([np.asarray(own.moments)[:, :bands] for own in found], 1),
    )
    mean = np.average(means, 0, weights)
    std = np.sqrt(np.average(variances + (means - mean) ** 2, 0, weights))
    # A constant band says nothing, and any scale will do for it.
    std = np.where(std > 1e-7 * np.abs(mean), std, 1)
    return [float(f"{value:.7g}") for value in mean], [float(f"{value:.5g}") for value in std]


def _named_colours(tags: Sequence[Mapping[str, Any]], numbers: Sequence[int]) -> list[int] | None:
    # GDAL calls any first three bytes RGB, so a name counts for more.
    found = {
        own.get(key, "").lower(): number
        for key in ("colour", "name")
        for number, own in zip(numbers, tags, strict=True)
    }
    colours = [found[colour] for colour in RGB if colour in found]
    return colours if len({*colours}) == 3 else None


def choose_image_format(
    asked: ImageFormat,
    picture_bands: Bands,
    everything: Sequence[PairStats],
    train: Sequence[PairStats],
    scale: float,
) -> ImageFormat:
    """Images that state another scale, offset or order of bands than most are converted, and then measured."""
    images = dict(_summaries(everything))
    trained = _summaries(train) or images
    if all(own.tags == (Band(),) for own in images.values()):
        return _format_for(asked, picture_bands, images, trained, scale)
    count = Counter(own.count + own.alpha_is_band for own in trained.values()).most_common(1)[0][0]
    numbers = list(asked.bands or range(1, count + 1))
    tags = usual_tags([own.tags for own in trained.values()], numbers)
    unlike = [image for image, own in images.items() if not is_stored_alike(tags, own.tags, numbers)]
    alike = {image: own for image, own in trained.items() if image not in unlike} or trained

    def chosen(images: Summaries, trained: Summaries) -> ImageFormat:
        own = _format_for(asked, picture_bands, images, trained, scale)
        tags = usual_tags([summary.tags for summary in all_trained], own.band_numbers)
        shown = picture_bands or (own.mean and _named_colours(tags, own.band_numbers)) or own.picture_bands
        return dataclasses.replace(own, band_tags=tags, picture_bands=shown and list(shown))

    all_trained = list(trained.values())
    first = chosen(alike, alike) if unlike else asked
    for image in unlike:
        file = decode(image)
        first.own_values(file, image)
        images[image] = summarise_bands(file, first)[0]
    return chosen(images, {image: images[image] for image in trained})


def _format_for(
    asked: ImageFormat, picture_bands: Bands, images: Summaries, trained: Summaries, scale: float
) -> ImageFormat:
    """Grey and RGB stay pictures, as do one or three bands with a value range. Other bands are standardised."""
    if asked.value_range or not images:
        return dataclasses.replace(asked, picture_bands=picture_bands if images else None)
    ranges = _deep_ranges(images, asked.no_data is None)
    # Three bytes a pixel are colours, whatever a file calls them.
    pictures = [own.is_picture or (own.count == 3 and not own.deep_range) for own in images.values()]
    in_order = 2 * sum(is_rgb_order(own.tags) for own in trained.values()) >= len(trained)
    if not asked.bands and all(pictures) and in_order and not _takes_alpha(images, None):
        ends = [float(f"{end:.6g}") for own in ranges for end in own]
        value_range = (min(ends), max(ends) if max(ends) > min(ends) else max(ends) + 1) if ends else None
        return dataclasses.replace(asked, value_range=value_range, picture_bands=picture_bands)

    count = _band_count(images, asked.bands)
    numbers = list(asked.bands or range(1, count + 1))
    if len(numbers) > _MOST_RESIZED_BANDS and scale != 1:
        raise ConfigError(f"OpenCV cannot resize {len(numbers)} bands. Leave out --scale, or choose --bands.")
    mean, std = _statistics(trained, len(numbers))
    shown = picture_bands or [numbers[min(index, len(numbers) - 1)] for index in range(3)]
    chosen: dict[str, Any] = dict(bands=numbers, band_count=count) if asked.bands else {}
    return ImageFormat(mean=mean, std=std, picture_bands=list(shown), no_data=asked.no_data, **chosen)


def loader_settings(image_format: ImageFormat) -> dict[str, Any]:
    settings = {name: value for name, value in vars(image_format).items() if value != getattr(ImageFormat, name)}
    if "value_range" in settings:
        settings["value_range"] = tuple(settings["value_range"])
    if not np.isfinite(settings.get("no_data", 0)):
        settings["no_data"] = Code(f'float("{settings["no_data"]}")')
    return dict(type="LoadScaledImage", **settings)


def with_stem(backbone: dict[str, Any], image_format: ImageFormat) -> dict[str, Any]:
    """The backbone's settings for these bands. Its RGB weights are adapted as they load."""
    return backbone | dict(in_channels=len(image_format.mean)) if image_format.mean else backbone


def augmentations(image_format: ImageFormat, scale: float) -> dict[str, Any]:
    """The training pipeline's `rescale` and `jitter` steps."""
    scales = tuple(round(scale * factor, 4) for factor in (0.8, 1.0, 1.25))
    rescale = f'dict(type="RandomChoice", transforms=[[dict(type="Resize", scale_factor=f)] for f in {scales}])'
    too_many = len(image_format.mean) > _MOST_RESIZED_BANDS
    return dict(
        rescale=dict(type="RandomFlip", prob=0.5, direction="vertical") if too_many else Code(rescale),
        jitter=dict(type="RandomBandJitter")
        if image_format.mean
        # Larger shifts would black out the dim objects of a microscope's image.
        else dict(type="PhotoMetricDistortion", brightness_delta=16),
    )


def summary(image_format: ImageFormat) -> dict[str, str]:
    """Describe the choices by subject, with the flags that change them."""
    lines = {}
    if image_format.value_range:
        low, high = image_format.value_range
        lines["range"] = f"in images of more than 8 bits, {low:g} is black and {high:g} white (--value-range)"
    if image_format.mean:
        numbers, shown = image_format.band_numbers, " ".join(map(str, image_format.picture_bands or ()))
        used = (
            f"{' '.join(map(str, numbers))} of {image_format.band_count}"
            if image_format.bands
            else f"all {len(numbers)}"
        )
        lines["bands"] = f"{used} (--bands), each standardised. Pictures show {shown} (--picture-bands)"
    if scaled := [own for own in image_format.band_tags or () if Band(**own).is_scaled]:
        own = Band(**scaled[0])
        lines["values"] = f"stored with scale {own.scale:g} and offset {own.offset:g}. Other tags are converted"
    if image_format.no_data is not None:
        lines["no data"] = f"{image_format.no_data:g} (--no-data)"
    return lines
