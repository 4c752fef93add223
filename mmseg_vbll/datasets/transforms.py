"""Pipeline steps for images of any depth and bands, and for masks of any encoding."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform
from mmseg.registry import TRANSFORMS

from mmseg_vbll.compat.configs import type_name
from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.io.decoding import decode
from mmseg_vbll.io.image_format import Bands, ImageFormat, Raster
from mmseg_vbll.io.pixel_values import ValueRange
from mmseg_vbll.labels import ImageInfo, MaskSpec
from mmseg_vbll.labels.layers import combine_masks


def as_loaded(raster: Raster, to_float32: bool = False) -> dict[str, Any]:
    """Return the `img` and the shapes that LoadImageFromFile would give. Colours become BGR; bands keep order."""
    image = raster.values
    if image.dtype == np.uint8:
        image = np.ascontiguousarray(image[..., ::-1], np.float32 if to_float32 else np.uint8)
    return dict(img=image, img_shape=image.shape[:2], ori_shape=image.shape[:2])


@TRANSFORMS.register_module()
class LoadScaledImage(BaseTransform):
    """LoadImageFromFile for any bit depth and any bands. It refuses truncated files, and those with extra pages.

    It gives BGR bytes or, with `mean` and `std`, standardised bands as floats. Bands are numbered from 1.

    Args:
        value_range: the values that become 0 and 255, in grey or RGB files of more than 8 bits.
        to_float32: as in LoadImageFromFile.
        bands: the bands to read, in this order. By default all.
        band_count: how many bands each file must have, where `bands` takes only some.
        mean: each band's mean, in the files' own units.
        std: each band's standard deviation.
        picture_bands: the three of `bands` that pictures show as red, green and blue. By default the first.
        no_data: the value that marks missing pixels, in place of each file's own.
        band_tags: what the training images state of each band. Files that state otherwise are converted.
    """

    def __init__(
        self,
        value_range: ValueRange = None,
        to_float32: bool = False,
        bands: Bands = None,
        band_count: int | None = None,
        mean: Sequence[float] = (),
        std: Sequence[float] = (),
        picture_bands: Bands = None,
        no_data: float | None = None,
        band_tags: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        self.format = ImageFormat(value_range, bands, band_count, mean, std, picture_bands, no_data, band_tags)
        self.value_range, self.to_float32 = value_range, to_float32

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        file = decode(results["img_path"])
        raster = self.format.read(file, results["img_path"])
        for_the_mask = dict(exif_orientation=file.orientation, valid_pixels=raster.valid)
        return results | as_loaded(raster, self.to_float32) | for_the_mask


@dataclass
class LoadMask:
    """The pipeline step that FolderSegDataset runs in place of LoadAnnotations."""

    spec: MaskSpec

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        if "seg_map_path" not in results:
            raise DataError(f"{results['img_path']} has no mask, or several. Give it one, or remove it.")
        orientation, valid = results.get("exif_orientation", 1), results.get("valid_pixels")
        image = ImageInfo(results["img_path"], results["ori_shape"], orientation, valid)
        masks = [results.get("drawing") or results["seg_map_path"], *results.get("corrections", ())]
        combined = combine_masks(self.spec, image, masks)
        for_fit = dict(stroke_pixels=combined.strokes, unlisted_classes=combined.unlisted)
        return results | dict(gt_seg_map=combined.labels, seg_fields=["gt_seg_map"]) | for_fit


def with_our_loaders(steps: Any, load_mask: Callable[[dict], dict] | None = None) -> Any:
    """Replace the stock loaders, nested ones too. An image loader with options, such as a backend, stays."""
    if isinstance(steps, list | tuple):
        return [with_our_loaders(step, load_mask) for step in steps]
    if not isinstance(steps, Mapping):
        return steps
    options = {key: value for key, value in steps.items() if key != "type" and value is not None}
    if type_name(steps) == "LoadImageFromFile" and options.keys() <= {"to_float32"}:
        return dict(type="LoadScaledImage", **options)
    if type_name(steps) == "LoadAnnotations" and load_mask is not None:
        return load_mask
    nested = {"transforms": with_our_loaders(steps["transforms"], load_mask)} if "transforms" in steps else {}
    return {**steps, **nested}


def image_loader(steps: Any) -> LoadScaledImage | None:
    """Return the LoadScaledImage among built pipeline steps, if there is one."""
    return next((step for step in steps if isinstance(step, LoadScaledImage)), None)


def image_format_of(steps: Any) -> ImageFormat:
    """Return how built pipeline steps read an image."""
    loader = image_loader(steps)
    return loader.format if loader else ImageFormat()


@TRANSFORMS.register_module()
class RandomBandJitter(BaseTransform):
    """Stands in for PhotoMetricDistortion, which takes three bytes a pixel, on standardised bands.

    Args:
        shared: the most by which all bands together are scaled, and shifted in standard deviations.
        separate: the same for each band alone. Keep it small where the ratios of bands tell classes apart.
    """

    def __init__(self, shared: float = 0.2, separate: float = 0.05) -> None:
        self.shared, self.separate = shared, separate

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        # OpenCV's resizing drops the axis of a single band.
        image = np.atleast_3d(results["img"])
        if image.dtype.kind != "f":
            raise ConfigError("RandomBandJitter needs standardised bands. Give LoadScaledImage a mean and a std.")
        together, apart = np.random.uniform(-1, 1, (2, 1)), np.random.uniform(-1, 1, (2, image.shape[2]))
        gain, shift = (self.shared * together + self.separate * apart).astype(np.float32)
        return results | dict(img=image * (1 + gain) + shift)
