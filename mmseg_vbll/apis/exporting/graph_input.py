"""The test pipeline, the preprocessor and the cutting of windows, as a stage that can be traced for any size."""

from collections.abc import Callable
from typing import Any

import torch
from mmcv.transforms import LoadImageFromFile, Pad, Resize
from mmseg.datasets.transforms import ResizeToMultiple, RGB2Gray
from torch import Tensor, nn

from mmseg_vbll.apis.exporting import graph_resizing as ops
from mmseg_vbll.errors import ConfigError
from mmseg_vbll.inference.model import LoadedModel
from mmseg_vbll.io.image_format import MAX_DEVIATIONS
from mmseg_vbll.models.windows import LEAST_SIDE

# Logits in one band.
_BAND_LOGITS = 2**17
# libpng's shares of blue, green and red in grey, times 2^15.
_GREY_WEIGHTS = (3737, 19234, 9797)


def loads_grey(loaded: LoadedModel) -> bool:
    """Whether the config's loader is a stock one that gives one channel."""
    kind = getattr(loaded.pipeline.loader, "color_type", "color")
    stem = next((module for module in loaded.model.backbone.modules() if isinstance(module, nn.Conv2d)), None)
    return kind.startswith("grayscale") or (kind == "unchanged" and stem is not None and stem.in_channels == 1)


def _resized_size(step: Resize, size: Tensor) -> Tensor:
    wanted = torch.tensor(step.scale[::-1]) if step.scale else ops.scaled_length(size, step.scale_factor[::-1])
    if not step.keep_ratio:
        return wanted + 0 * size
    wanted, present = wanted.double(), size.double()
    return ops.scaled_length(size, (wanted.max() / present.max()).minimum(wanted.min() / present.min()))


def _padded_size(size: Tensor, least: Any, divisor: int | None) -> Tensor:
    return ops.rounded_up(size, divisor) if divisor else torch.tensor(list(least))


def _traceable(step: Any, config: object) -> Callable[[Tensor], Tensor]:
    """A pipeline step, on N×H×W×C images."""
    is_bilinear = (
        getattr(step, "interpolation", None) in (None, "bilinear") and getattr(step, "backend", "cv2") == "cv2"
    )
    if isinstance(step, Resize) and is_bilinear:
        return lambda images: ops.resized_as_opencv(images, _resized_size(step, ops.size_of(images)))
    if type(step) is ResizeToMultiple and is_bilinear:
        return lambda images: ops.resized_as_opencv(images, ops.rounded_up(ops.size_of(images), step.size_divisor))
    if type(step) is Pad and step.padding_mode == "constant" and not step.pad_to_square:
        least, value = step.size and step.size[::-1], step.pad_val.get("img", 0)
        return lambda images: ops.padded(
            images, _padded_size(ops.size_of(images), least, step.size_divisor), value
        )
    if type(step) is RGB2Gray:
        count = step.out_channels or 3
        return lambda images: (images * torch.tensor(step.weights)).sum(3, keepdim=True).repeat(1, 1, 1, count)
    raise ConfigError(
        f"The test pipeline of {config} has {step!r}, which a graph cannot do, so its results would differ from "
        "`predict`'s. Take that step out of the config and do it in your own program, or use `predict`."
    )


class InputStage(nn.Module):
    """From images to each network's windows.

    The images are N×H×W×3 RGB bytes or, if the loader standardises bands, N×H×W×C floats in their own units.
    """

    def __init__(self, loaded: LoadedModel) -> None:
        super().__init__()
        pipeline, config = loaded.pipeline, loaded.cfg.filename
        if pipeline.custom_loader and type(pipeline.loader) is not LoadImageFromFile:
            _traceable(pipeline.loader, config)
        self._loaded, self._is_grey, steps = loaded, loads_grey(loaded), pipeline.transforms[:-1]
        self._steps = [(_traceable(step, config), isinstance(step, Pad)) for step in steps]
        if (scale := loaded.scaling.of(None)[0]) != 1:
            self._steps.insert(
                pipeline.scaled_before, (lambda images: ops.resized_with_antialiasing(images, scale), False)
            )
        preprocessor = loaded.model.data_preprocessor
        self._mean = getattr(preprocessor, "mean", torch.zeros(1)).flatten()
        self._std = getattr(preprocessor, "std", torch.ones(1)).flatten()
        #: Whether the networks see another size than the images', apart from padding.
        self.resizes = scale != 1 or any(isinstance(step, Resize | ResizeToMultiple) for step in steps)

    def _as_loaded(self, image: Tensor) -> Tensor:
        image_format = self._loaded.image_format
        if not image_format.mean:
            colours = image.int().flip(3)
            if self._is_grey:
                colours = (colours * torch.tensor(_GREY_WEIGHTS).int()).sum(3, keepdim=True).int() // 2**15
            return colours.float() if self._loaded.pipeline.loader.to_float32 else colours
        mean, std = (torch.tensor(list(values)).float() for values in (image_format.mean, image_format.std))
        scaled = ((image - mean) / std).clamp(-MAX_DEVIATIONS, MAX_DEVIATIONS)
        valid = image.sum(3, keepdim=True).isfinite()
        sums, counts = (part.sum((1, 2), keepdim=True) for part in (scaled.where(valid, 0.0), valid.float()))
        return scaled.where(valid, sums / counts.clamp(min=1))

    def _preprocessed(self, images: Tensor) -> Tensor:
        preprocessor, images = self._loaded.model.data_preprocessor, images.float()
        if images.shape[3] == 3 and preprocessor.channel_conversion:
            images = images.flip(3)
        images = (images - self._mean) / self._std
        if settings := preprocessor.test_cfg:
            size = _padded_size(ops.size_of(images), settings.get("size"), settings.get("size_divisor"))
            images = ops.padded(images, size, preprocessor.pad_val)
        return ops.padded(images, torch.tensor([LEAST_SIDE] * 2), 0)

    def _crop_and_stride(self, settings: Any, packed: Tensor, size: Tensor) -> Tensor:
        automatic = self._loaded.tiling.large_test_cfg
        if settings.mode == "slide":
            return torch.tensor([list(settings.crop_size), list(settings.stride)])
        if not automatic:
            return torch.stack([size, size])
        is_large = packed[0] * packed[1] > self._loaded.tiling.most_whole_pixels
        return self._crop_and_stride(automatic, packed, size).where(is_large, size)

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        """The images' rows in B bands of R, as B×R, and two tensors for each network.

        They are its windows in reading order, V×N×C×h×w, and its layout. That is 2×5: for the rows and for the
        columns, the length before and after padding, and the windows' extent, stride and number.
        """
        images, unpadded = self._as_loaded(image), None
        for step, pads in self._steps:
            unpadded = ops.size_of(images) if pads else None
            images = step(images)
        packed, images = ops.size_of(images), self._preprocessed(images)
        size, results = ops.size_of(images), []
        for network in self._loaded.model.networks():
            crop, stride = self._crop_and_stride(network.test_cfg, packed, size)
            extent = crop.minimum(size)
            count = (size - extent + stride - 1) // stride + 1
            starts = [(ops.count_to(count[i]) * stride[i]).minimum(size[i] - extent[i]) for i in (0, 1)]
            rows, columns = (starts[i][:, None] + ops.count_to(extent[i]) for i in (0, 1))
            windows = ops.gathered(ops.gathered(images, 2, columns), 1, rows).permute(1, 3, 0, 5, 2, 4)
            layout = [packed if unpadded is None else unpadded, size, extent, stride, count]
            results += [windows.flatten(0, 1), torch.stack(layout, dim=1)]
        total, band_rows = (
            image.shape[0] * image.shape[1],
            _BAND_LOGITS // (self._loaded.model.num_classes * image.shape[2]) + 2,
        )
        # The last band is filled up with copies of the last row.
        bands = torch.arange((total + band_rows - 1) // band_rows)[:, None] * band_rows + torch.arange(band_rows)
        return bands.clamp(max=total - 1), *results
