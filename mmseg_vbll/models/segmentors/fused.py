"""A segmentor's cell and pixel stages through the Triton kernels, which are imported only when they run."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from mmseg_vbll.functional import LogitDistribution
from mmseg_vbll.functional.cell_summary import CellSummary, LabelledPrediction
from mmseg_vbll.models.blocks import Tensors
from mmseg_vbll.models.resampling import SparseTile
from mmseg_vbll.models.scorers import PATCH_VARIANCE, MaxLogitScorer, Scorer, UnknownScorer
from mmseg_vbll.models.segmentors.coarse_outputs import Channels

if TYPE_CHECKING:
    from mmseg_vbll.models.segmentors.encoder_decoder import UncertaintyEncoderDecoder

_IN_KERNEL = (Scorer.score_pixels, MaxLogitScorer.score_pixels, UnknownScorer.score_pixels)


def summarise(logits: LogitDistribution) -> CellSummary:
    from mmseg_vbll.functional.kernels import launch

    return launch.summarise(logits)


def kernel_gives_all_maps(model: "UncertaintyEncoderDecoder") -> bool:
    """False where torch needs each class's values afterwards: for a second opinion, or a user's `score_pixels`."""
    return len(model.networks()) == 1 and all(type(s).score_pixels in _IN_KERNEL for s in model.ready_scorers())


def fused_pixels(
    model: "UncertaintyEncoderDecoder", outputs: Sequence[tuple[SparseTile, Channels]], step: int
) -> Tensors:
    """What `model.pixels` gives. `logits` may give way to `sampled`, of every `step` rows and columns."""
    from mmseg_vbll.functional.kernels.launch import UnknownScale, predict_tile

    (tile, channels), scorer = outputs[0], model.unknown_scorer
    names, has_unknown = channels.names, scorer.is_ready(None)
    terms = ("total", "negative_max_logit", *names)
    if not kernel_gives_all_maps(model) or (has_unknown and scorer.term_weights.keys() - terms):
        return _scored_by_torch(model, outputs)
    unknown = None
    if has_unknown:
        unknown = UnknownScale(tuple(scorer.term_weights.get(name, 0.0) for name in terms), scorer.segments)
    result = predict_tile(
        *tile,
        channels.logits,
        keep_labels=model.keep_labels,
        step=step,
        factor=model.width.factor if model.has_width else None,
        log_variance=names.index(PATCH_VARIANCE) if PATCH_VARIANCE in names else None,
        unknown=unknown,
    )
    maps = dict(zip(names, result.channels.unbind(1), strict=True)) | result.maps
    classes = {"labels": result.labels, "logits" if step == 1 else "sampled": result.log_probs}
    return {name: maps[name] for name in model.map_names()} | classes


def _scored_by_torch(
    model: "UncertaintyEncoderDecoder", outputs: Sequence[tuple[SparseTile, Channels]]
) -> Tensors:
    """The kernel gives each network's logits and raw prediction at the pixels, and the model does the rest."""
    from mmseg_vbll.functional.kernels.launch import predict_tile

    predictions, resampled = [], []
    for index, (tile, channels) in enumerate(outputs):
        keep_labels = model.keep_labels and index == 0
        maps, labels, log_probs, stack = predict_tile(
            *tile, channels.logits, keep_labels=keep_labels, keep_moments=True
        )
        entropies = maps["total"], maps["aleatoric"], maps["epistemic"]
        predictions.append(LabelledPrediction(log_probs[None], *entropies, labels, maps["confidence"]))
        resampled.append(channels.split(stack))
    prediction, maps = model.score(model.mix(*predictions), resampled, model.ready_scorers())
    return maps | dict(labels=prediction.labels, logits=prediction.log_probs[0])
