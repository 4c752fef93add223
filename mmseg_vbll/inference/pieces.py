"""Predict a large image piece by piece, so that neither its input nor its maps are ever held whole."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmseg.structures import SegDataSample

from mmseg_vbll.inference.model import LoadedModel
from mmseg_vbll.inference.resizing import resized_part, scaled_size
from mmseg_vbll.io.geotiff import TILE
from mmseg_vbll.io.image_format import Raster
from mmseg_vbll.io.scene import Scene
from mmseg_vbll.models.samples import class_logits, sampling_step, set_fields
from mmseg_vbll.models.tiling.lazy_input import LazyInput, works_by_pixel
from mmseg_vbll.models.tiling.windows import LEAST_SIDE, WindowPlan

# A row of windows is held until the next is done. These bound its pixels times the classes, and its width.
_ROW_LOGITS, _WIDTHS = 2**27, (2048, 8192)


@dataclass(frozen=True)
class Piece:
    """Some rows and columns of an image, and their prediction. Pieces end at the edges of GeoTIFF tiles.

    `sampled_at` says which of its own rows and columns the `sampled_log_probs` of its sample are at.
    """

    rows: slice
    columns: slice
    sample: SegDataSample
    sampled_at: tuple[slice, slice]


def reads_by_window(model: LoadedModel) -> bool:
    """Whether `raster_pieces` can be used."""
    return model.pipeline.only_loads and works_by_pixel(model.model.data_preprocessor)


def _column_spans(model: LoadedModel, grid: WindowPlan, sample: SegDataSample) -> list[slice]:
    """The windows at the border of two spans run twice, so the spans are as wide as the memory allows."""
    axis, width = grid.columns, grid.columns.original
    if "windows" not in sample and any(network.test_cfg.mode != "slide" for network in model.networks):
        return [slice(0, width)]
    most = _ROW_LOGITS // (max(len(model.data.classes), 1) * grid.rows.extent) * width // axis.length
    count = -(-width // min(max(most, _WIDTHS[0]), _WIDTHS[1]))
    step = TILE * -(-width // (count * TILE))
    return [slice(left, min(left + step, width)) for left in range(0, width, step)]


def _pieces(model: LoadedModel, image: Any, sample: SegDataSample, keep_logits: bool) -> Iterator[Piece]:
    grid = WindowPlan(image, sample, model.model.test_cfg)
    spans, about = _column_spans(model, grid, sample), dict(img_path=sample.get("img_path"))
    for columns in spans:
        if len(spans) > 1:
            sample.set_metainfo(dict(only_columns=columns))
        step = sampling_step((grid.rows.original, columns.stop - columns.start))
        for rows, fields in model.blocks(image, sample, keep_logits, TILE):
            at = slice(-rows.start % step, None, step), slice(0, None, step)
            if "seg_logits" in fields:
                fields["sampled_log_probs"] = class_logits(fields["seg_logits"][:, at[0], at[1]]).log_softmax(0)
            yield Piece(rows, columns, set_fields(SegDataSample(metainfo=about), fields), at)


def _lazy_pieces(
    model: LoadedModel, read: Any, size: tuple[int, int], sample: SegDataSample, keep_logits: bool
) -> Iterator[Piece]:
    image = LazyInput(read, size, model.model.data_preprocessor, LEAST_SIDE)
    height, width = sample.get("unpadded_shape", size)
    sample.set_metainfo(dict(img_padding_size=(0, image.shape[3] - width, 0, image.shape[2] - height)))
    return _pieces(model, image, sample, keep_logits)


def raster_pieces(model: LoadedModel, raster: Raster | Scene, path: Path, keep_logits: bool) -> Iterator[Piece]:
    """Run the pipeline on each window as it is needed."""
    size = scaled_size(raster.size, model.scaling.of(path))
    sample = SegDataSample(metainfo=dict(img_path=str(path), ori_shape=raster.size, img_shape=size))
    model.choose_windows(sample, size)

    def channels_last(*window: slice) -> np.ndarray:
        return model.pipeline.pack(raster.part(*window)).permute(1, 2, 0).numpy()

    def read(*window: slice) -> torch.Tensor:
        same = size == tuple(raster.size)
        values = channels_last(*window) if same else resized_part(channels_last, raster.size, size, *window)
        return torch.from_numpy(values).permute(2, 0, 1)

    return _lazy_pieces(model, read, size, sample, keep_logits)


def packed_pieces(model: LoadedModel, packed: dict[str, Any], keep_logits: bool) -> Iterator[Piece]:
    """For a pipeline that needs the whole image. Takes what it returned."""
    sample, size = packed["data_samples"], tuple(packed["inputs"].shape[1:])
    model.choose_windows(sample, size)
    if not works_by_pixel(model.model.data_preprocessor):
        return _pieces(model, *model.preprocess(packed), keep_logits)
    inputs = packed["inputs"]
    return _lazy_pieces(model, lambda *window: inputs[:, window[0], window[1]], size, sample, keep_logits)
