"""Predict a large image piece by piece, so that neither its input nor its maps are ever held whole."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmseg.structures import SegDataSample

from mmseg_vbll.files.geotiff import TILE
from mmseg_vbll.files.image_format import Raster
from mmseg_vbll.files.scene import Scene
from mmseg_vbll.loading.model import LoadedModel
from mmseg_vbll.models.samples import class_logits, sampling_step, set_fields
from mmseg_vbll.models.tiling.lazy_input import LazyInput, works_by_pixel
from mmseg_vbll.models.tiling.windows import LEAST_SIDE, WindowGrid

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


def _column_spans(model: LoadedModel, grid: WindowGrid, sample: SegDataSample) -> list[slice]:
    """The windows at the border of two spans run twice, so the spans are as wide as the memory allows."""
    axis, width = grid.columns, grid.columns.original
    networks = model.model.networks() if hasattr(model.model, "networks") else [model.model]
    slides = "windows" in sample or all((net.test_cfg or {}).get("mode") == "slide" for net in networks)
    if not slides or axis.flipped or axis.length - sum(axis.padding) != width:
        return [slice(0, width)]
    most = _ROW_LOGITS // (max(len(model.data.classes), 1) * grid.rows.extent)
    count = -(-width // min(max(most, _WIDTHS[0]), _WIDTHS[1]))
    step = TILE * -(-width // (count * TILE))
    return [slice(left, min(left + step, width)) for left in range(0, width, step)]


def _pieces(model: LoadedModel, image: Any, sample: SegDataSample, keep_logits: bool) -> Iterator[Piece]:
    grid = WindowGrid(image, sample, model.model.test_cfg)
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
    sample = SegDataSample(metainfo=dict(img_path=str(path), ori_shape=raster.size, img_shape=raster.size))
    model.choose_windows(sample, raster.size)
    with model.naming_failures(sample, raster.size):
        yield from _lazy_pieces(
            model, lambda *window: model.pipeline.pack(raster.part(*window)), raster.size, sample, keep_logits
        )


def packed_pieces(model: LoadedModel, packed: dict[str, Any], keep_logits: bool) -> Iterator[Piece]:
    """For a pipeline that needs the whole image. Takes what it returned."""
    sample, size = packed["data_samples"], tuple(packed["inputs"].shape[1:])
    model.choose_windows(sample, size)
    with model.naming_failures(sample, size):
        if works_by_pixel(model.model.data_preprocessor):
            inputs = packed["inputs"]
            yield from _lazy_pieces(
                model, lambda *window: inputs[:, window[0], window[1]], size, sample, keep_logits
            )
        else:
            yield from _pieces(model, *model.preprocess(packed), keep_logits)
