"""Record in a checkpoint how its training data was read, and compare that with a config that is used later."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmseg_vbll.compat.configs import parse_config_text, segmentor_of
from mmseg_vbll.datasets.checks import some_of
from mmseg_vbll.errors import CheckpointError
from mmseg_vbll.files.image_format import ImageFormat
from mmseg_vbll.files.masks import MaskEncoding, spelled

META_KEY = "vbll_data"


def _normalisation(cfg: Mapping[str, Any]) -> dict[str, Any]:
    """Return `mean`, `std` and `bgr_to_rgb`, or nothing if the config does not give them."""
    # mmseg 0.x has `img_norm_cfg` in place of a data preprocessor.
    found = segmentor_of(cfg).get("data_preprocessor") or cfg.get("data_preprocessor") or cfg.get("img_norm_cfg")
    if not isinstance(found, Mapping):
        return {}
    numbers = {key: found.get(key) and [float(value) for value in found[key]] for key in ("mean", "std")}
    return numbers | dict(bgr_to_rgb=any(found.get(key) for key in ("bgr_to_rgb", "rgb_to_bgr", "to_rgb")))


def _image_settings(own: ImageFormat) -> dict[str, Any]:
    bands = dict(bands=[*map(int, own.band_numbers)], mean=[*map(float, own.mean)], std=[*map(float, own.std)])
    return dict(value_range=own.value_range and [*map(float, own.value_range)]) | (
        bands if own.band_numbers else {}
    )


def data_record(
    image_format: ImageFormat | None,
    encoding: MaskEncoding | None = None,
    cfg: Mapping[str, Any] | None = None,
    images: Sequence[Path] = (),
) -> dict[str, Any]:
    """Return the plain data to store in a checkpoint as `meta[META_KEY]`. `images` are the training images."""
    return _image_settings(image_format or ImageFormat()) | dict(
        labels={spelled(value): label for value, label in encoding.labels.items()} if encoding else {},
        normalisation=_normalisation(cfg or {}),
    )


def range_changes(meta: Mapping[str, Any], image_format: ImageFormat) -> list[str]:
    """Return a warning for each change to the bands or their scaling, which other images may need."""
    then, now = meta.get(META_KEY, {}), _image_settings(image_format)
    return [
        f"The model was trained with {key}={then[key]}, but the config has {now.get(key)}."
        for key in ("value_range", "bands", "mean", "std")
        if then.get(key) and then[key] != now.get(key)
    ]


def normalisation_changes(meta: Mapping[str, Any], cfg: Mapping[str, Any]) -> list[str]:
    """Return a warning for each of the preprocessor's `mean`, `std` and `bgr_to_rgb` that has changed."""
    then = meta.get(META_KEY, {}).get("normalisation") or _normalisation(
        parse_config_text(meta.get("cfg") or meta.get("config"))
    )
    return [
        f"The model was trained with {key}={then[key]}, but the config has {now}. "
        f"Restore model.data_preprocessor.{key}, unless these images need the change."
        for key, now in _normalisation(cfg).items()
        if key in then and not (np.shape(now) == np.shape(then[key]) and np.allclose(now or 0, then[key] or 0))
    ]


def label_changes(meta: Mapping[str, Any], encoding: MaskEncoding | None) -> list[str]:
    """Return a warning if a mask value now stands for another class."""
    then, now = meta.get(META_KEY, {}).get("labels", {}), data_record(None, encoding)["labels"]
    moved = [value for value, label in now.items() if then.get(value, label) != label]
    return [f"The mask values {some_of(moved)} mean other classes than they did in training."] if moved else []


def check_class_order(meta: Mapping[str, Any], classes: Sequence[str], checkpoint: object) -> None:
    """Raise CheckpointError if a class name has moved to another index. Renamed classes are accepted."""
    trained = list((meta.get("dataset_meta") or {}).get("classes") or meta.get("CLASSES") or ())
    moved = [
        name for index, name in enumerate(classes) if name in trained and trained[index : index + 1] != [name]
    ]
    if moved:
        raise CheckpointError(
            f"{checkpoint} has the classes {some_of(trained)}, but the config has {some_of(moved)} at other "
            "places. Use the config that it was trained with."
        )
