"""The labels and maps of a plain segmentor, which has no Bayesian head."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from mmseg.models import EncoderDecoder
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.structures import SegDataSample
from torch import Tensor

from mmseg_vbll.evaluation.pixels import read_pixels
from mmseg_vbll.maps import MAPS
from mmseg_vbll.models.samples import SampledPixels, class_logits
from mmseg_vbll.models.tiling.bands import Band, join_bands
from mmseg_vbll.models.tiling.windows import WindowPlan


def plain_fields(sample: SegDataSample, names: Sequence[str]) -> dict[str, Tensor]:
    """The labels and the named maps, from mmseg's own prediction."""
    bands = [pixels.maps for pixels in read_pixels(sample.to_dict())]
    maps = {MAPS[name].sample_field: torch.cat([band[name] for band in bands])[None] for name in names}
    return maps | dict(pred_sem_seg=sample.pred_sem_seg.data.long())


def _window_logits(model: Any, views: Tensor, sample: SegDataSample) -> Tensor:
    """At the head's resolution if mmseg would only upsample them, since that takes a sixteenth of the memory."""
    head = type(model.decode_head)
    methods = type(model).encode_decode, getattr(head, "predict", None), getattr(head, "predict_by_feat", None)
    if methods == (EncoderDecoder.encode_decode, BaseDecodeHead.predict, BaseDecodeHead.predict_by_feat):
        return model(views, mode="tensor")
    return model.encode_decode(views, [sample.metainfo | dict(img_shape=views.shape[2:])] * len(views))


def plain_blocks(
    model: Any, names: Sequence[str], image: Any, sample: SegDataSample, keep_logits: bool, block_rows: int | None
) -> Iterator[Band]:
    """Like our segmentors' `predict_blocks`. mmseg's own sliding holds every logit of the image."""
    grid = WindowPlan(image, sample, model.test_cfg)
    size = grid.rows.original, grid.columns.original
    sampled = SampledPixels(max(model.out_channels, 2), size, image.device)

    def bands() -> Iterator[Band]:
        for rows, logits in grid.bands(
            lambda views: _window_logits(model, views, sample), model.out_channels, model.align_corners
        ):
            band = model.postprocess_result(logits.transpose(0, 1)[None])[0]
            band.set_metainfo(dict(img_path=sample.get("img_path")))
            sampled.add(rows, class_logits(band.seg_logits.data))
            yield rows, plain_fields(band, names) | (dict(seg_logits=band.seg_logits.data) if keep_logits else {})

    for rows, fields in join_bands(bands(), size[0], block_rows):
        yield rows, fields | ({} if keep_logits else dict(sampled_log_probs=sampled.within(rows).log_softmax(0)))
