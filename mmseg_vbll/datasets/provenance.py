"""Record in a checkpoint how its training data was read, and compare that with a config that is used later."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from mmseg.registry import DATASETS

from mmseg_vbll.compat.configs import parse_config_text, segmentor_of
from mmseg_vbll.datasets.settings import plain_datasets
from mmseg_vbll.errors import CheckpointError, DataError, format_list
from mmseg_vbll.io.band_tags import RGB, Band, is_stored_alike, usual_tags
from mmseg_vbll.io.decoding import decode, open_header
from mmseg_vbll.io.image_format import ImageFormat
from mmseg_vbll.io.mask_values import format_value
from mmseg_vbll.io.pixel_size import scale_record
from mmseg_vbll.io.pixel_values import is_deep, sample_of, usual_range
from mmseg_vbll.labels import MaskEncoding

META_KEY = "vbll_data"
# How many training images, and pixels in all, are decoded for their brightness.
_MEASURED_IMAGES, _MEASURED_PIXELS = 32, 2**25
# Above any image's, and unlike infinity valid in run.json.
_UNKNOWN_BRIGHTNESS = 1e30

#: A setting's name, its value in training, and its value in the config.
_Change = tuple[str, Any, Any]


def _normalisation(cfg: Mapping[str, Any]) -> dict[str, Any]:
    """Return `mean`, `std` and `bgr_to_rgb`, or nothing if the config does not give them."""
    # mmseg 0.x has `img_norm_cfg` in place of a data preprocessor.
    settings = (
        segmentor_of(cfg).get("data_preprocessor") or cfg.get("data_preprocessor") or cfg.get("img_norm_cfg")
    )
    if not isinstance(settings, Mapping):
        return {}
    numbers = {key: settings.get(key) and [float(value) for value in settings[key]] for key in ("mean", "std")}
    return numbers | dict(bgr_to_rgb=any(settings.get(key) for key in ("bgr_to_rgb", "rgb_to_bgr", "to_rgb")))


def _image_settings(image_format: ImageFormat) -> dict[str, Any]:
    """Return the value range, and any bands with their statistics, as plain data."""
    settings: dict[str, Any] = dict(
        value_range=image_format.value_range and [*map(float, image_format.value_range)]
    )
    if bands := [*map(int, image_format.band_numbers)]:
        settings |= dict(bands=bands, mean=[*map(float, image_format.mean)], std=[*map(float, image_format.std)])
    return settings


def _read_tags(images: Sequence[Path]) -> dict[Path, tuple[Band, ...]]:
    """Read what each file's header states of its bands. The data checks report those that cannot be read."""
    tags = {}
    for image in map(Path, images):
        with suppress(DataError), open_header(image) as header:
            tags[image] = header.stated["bands"]
    return tags


def _check_stored_alike(tags: Any, files: Mapping[Path, tuple[Band, ...]], image_format: ImageFormat) -> None:
    """Refuse files that need converting to `tags`, since a dataset with no `band_tags` reads them as stored."""
    fits = {bands: is_stored_alike(tags, bands, image_format.band_numbers) for bands in {*files.values()}}
    if unlike := [image for image, bands in files.items() if not fits[bands]]:
        raise DataError(
            f"These images state another scale, offset, unit or order of bands than the training images: "
            f"{format_list(unlike)}. To convert them, load images with LoadScaledImage and give it "
            f"band_tags={tags}."
        )


def _raster_record(
    image_format: ImageFormat, images: Sequence[Path], others: Sequence[Path] = ()
) -> dict[str, Any]:
    """Return the training images' `band_tags`, and in `dimmest` the brightness of the darkest of a sample."""
    tags, brightnesses, pixels = image_format.band_tags, [], 0
    if tags is None and (files := _read_tags(images)):
        tags = usual_tags(list(files.values()), image_format.band_numbers)
        _check_stored_alike(tags, files | _read_tags(others), image_format)
    measured = images[:: len(images) // _MEASURED_IMAGES + 1]
    for image in measured if image_format.mean or image_format.value_range else measured[:1]:
        with suppress(DataError):
            values, valid = image_format.values_as_trained(decode(image), image)
            if (image_format.mean or is_deep(values)) and (sample := sample_of(values, valid)).size:
                brightnesses.append(float(np.abs(usual_range(sample)).max()))
            if (pixels := pixels + values.shape[0] * values.shape[1]) > _MEASURED_PIXELS:
                break
    return dict(band_tags=list(map(dict, tags)), dimmest=min(brightnesses, default=None)) if tags else {}


def _labels(encoding: MaskEncoding | None) -> dict[str, int]:
    return {format_value(value): label for value, label in encoding.labels.items()} if encoding else {}


def data_record(
    image_format: ImageFormat | None,
    encoding: MaskEncoding | None = None,
    cfg: Mapping[str, Any] | None = None,
    images: Sequence[Path] = (),
    others: Sequence[Path] = (),
) -> dict[str, Any]:
    """Return the plain data to store in a checkpoint as `meta[META_KEY]`. `images` are the training images.

    Raises DataError if they, or the `others` that the run scores, are stored in ways that the config cannot join.
    """
    image_format = image_format or ImageFormat()
    record = _image_settings(image_format) | _raster_record(image_format, images, others)
    return record | dict(
        labels=_labels(encoding), normalisation=_normalisation(cfg or {}), scale=scale_record(images)
    )


def _trained_rasters(meta: Mapping[str, Any], cfg: Mapping[str, Any], image_format: ImageFormat) -> dict[str, Any]:
    """Return the checkpoint's `_raster_record`, or what can be settings out if it has none."""
    record = meta.get(META_KEY)
    if record is None:
        colours = RGB if not image_format.band_numbers else [""]
        return dict(band_tags=[dict(colour=colour, scale=None) for colour in colours], dimmest=_UNKNOWN_BRIGHTNESS)
    if "band_tags" not in record:
        # It learned its images as they are stored, and they may still be there.
        with suppress(Exception):  # A user's dataset class can fail in any way.
            loader = parse_config_text(meta.get("cfg")).get("train_dataloader") or cfg["train_dataloader"]
            parts = [
                DATASETS.build(settings | dict(pipeline=[])) for settings in plain_datasets(loader["dataset"])
            ]
            images = [part.get_data_info(index)["img_path"] for part in parts for index in range(len(part))]
            record = _raster_record(replace(image_format, band_tags=None), images[:: len(images) // 256 + 1])
    return record if "band_tags" in record else dict(band_tags=[dict(scale=None)], dimmest=_UNKNOWN_BRIGHTNESS)


def _differ(then: Any, now: Any) -> bool:
    return not (np.shape(now) == np.shape(then) and np.allclose(now or 0, then or 0))


def _normalisation_changes(meta: Mapping[str, Any], cfg: Mapping[str, Any]) -> list[_Change]:
    """A checkpoint with no record still has the text of its config, as `cfg` or, from mmseg 0.x, `config`."""
    then = (meta.get(META_KEY) or {}).get("normalisation")
    then = then or _normalisation(parse_config_text(meta.get("cfg") or meta.get("config")))
    return [(key, then[key], now) for key, now in _normalisation(cfg).items() if _differ(then.get(key, now), now)]


def _format_changes(record: Mapping[str, Any], image_format: ImageFormat) -> list[_Change]:
    now, keys = _image_settings(image_format), ["bands", "mean", "std"]
    # Bytes are never scaled, so a range may be added to a model that learned from them alone.
    if record.get("value_range") or record.get("dimmest"):
        keys.append("value_range")
    changes = [(key, record.get(key), now.get(key)) for key in keys if _differ(record.get(key), now.get(key))]
    if record.get("band_tags") and image_format.band_tags:
        bands = [Band(**tags) for tags in image_format.band_tags]
        if not is_stored_alike(record["band_tags"], bands, list(range(1, len(bands) + 1))):
            changes.append(("band_tags", record["band_tags"], image_format.band_tags))
    return changes


def check_config(
    meta: Mapping[str, Any],
    cfg: Mapping[str, Any],
    source: object,
    image_format: ImageFormat | None = None,
    encoding: MaskEncoding | None = None,
    given: Collection[str] = (),
    images: Sequence[Path] = (),
) -> None:
    """Raise CheckpointError if a config reads images or masks in another way than the checkpoint was trained.

    Args:
        meta: the checkpoint's.
        cfg: the config.
        source: the checkpoint's name, for the message.
        image_format: the config's, if it is to be compared.
        encoding: likewise.
        given: options of the command line. A setting that they name may differ.
        images: the files that a dataset will read. DataError is raised if they need a conversion that it lacks.
    """
    record, overridden = meta.get(META_KEY) or {}, set(re.findall(r"\w+", " ".join(given)))
    changes = _normalisation_changes(meta, cfg)
    if image_format and record:
        changes += _format_changes(record, image_format)
    problems = [f"{key}={then}, but the config has {now}" for key, then, now in changes if key not in overridden]
    trained_labels = record.get("labels", {})
    moved = [value for value, label in _labels(encoding).items() if trained_labels.get(value, label) != label]
    if moved and not overridden & {"mask_values", "void_values", "unknown_values", "reduce_zero_label"}:
        problems.append(f"other meanings of the mask values {format_list(moved)} than the config has")
    if problems:
        raise CheckpointError(
            f"{source} was trained with {'; and with '.join(problems)}. Use the config that it was trained with. "
            "If other images need the change, give it as a flag: --bands or --value-range of `predict`, or "
            "--cfg-options of `test`."
        )
    if image_format and image_format.band_tags is None and images and not overridden & {"bands", "value_range"}:
        tags = _trained_rasters(meta, cfg, image_format)["band_tags"]
        if Band(**tags[0]).scale is not None:
            _check_stored_alike(tags, _read_tags(images), image_format)


def trained_format(
    meta: Mapping[str, Any],
    cfg: Mapping[str, Any],
    source: object,
    image_format: ImageFormat,
    reading: Mapping[str, Any],
) -> ImageFormat:
    """Return a config's format with what the checkpoint knows of its training images, after `check_config`.

    `reading` has the options of `predict` that changed the format.
    """
    check_config(meta, cfg, source, image_format, given=[*reading, "band_tags"] if "bands" in reading else reading)
    # With --bands, the format's are no longer those of the training images.
    record = meta.get(META_KEY) or {}
    trained = replace(image_format, bands=record.get("bands"), picture_bands=None, band_count=None)
    learned = _trained_rasters(meta, cfg, trained if record else image_format)
    tags = image_format.band_tags or learned["band_tags"]
    dimmest = learned["dimmest"] or _UNKNOWN_BRIGHTNESS
    return replace(image_format, band_tags=tags, dimmest=dimmest).changed(**reading)


def check_class_order(meta: Mapping[str, Any], classes: Sequence[str], checkpoint: object) -> None:
    """Raise CheckpointError if a class name has moved to another index. Renamed classes are accepted."""
    trained = list((meta.get("dataset_meta") or {}).get("classes") or meta.get("CLASSES") or ())
    moved = [
        name for index, name in enumerate(classes) if name in trained and trained[index : index + 1] != [name]
    ]
    if moved:
        raise CheckpointError(
            f"{checkpoint} has the classes {format_list(trained)}, but the config has {format_list(moved)} at "
            "other places. Use the config that it was trained with."
        )
