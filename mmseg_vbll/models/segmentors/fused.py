"""A segmentor's cell and pixel stages through the Triton kernels, which are imported only when they run."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from mmseg_vbll.functional import LogitDistribution
from mmseg_vbll.functional.cell_summary import CellSummary, LabelledPrediction
from mmseg_vbll.models.blocks import Tensors
from mmseg_vbll.models.resampling import SparseTile
from mmseg_vbll.models.scorers import MaxLogitScorer, Scorer, UnknownScorer
from mmseg_vbll.models.segmentors.coarse_outputs import Channels

if TYPE_CHECKING:
    from mmseg_vbll.models.segmentors.encoder_decoder import UncertaintyEncoderDecoder

_IN_KERNEL = (Scorer.score_pixels, MaxLogitScorer.score_pixels, UnknownScorer.score_pixels)
_KERNEL_TERMS = ("total", "negative_max_logit")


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
    terms = (*_KERNEL_TERMS, *channels.names)
    weights = scorer.term_weights if scorer.is_ready(None) else None
    if kernel_gives_all_maps(model) and set(weights or ()) <= set(terms):
        unknown = None
        if weights is not None:
            unknown = UnknownScale(tuple(weights.get(name, 0.0) for name in terms), scorer.segments)
        factor = model.width.factor if model.has_width else None
        result = predict_tile(
            *tile, channels.logits, keep_labels=model.keep_labels, step=step, factor=factor, unknown=unknown
        )
        maps = dict(zip(channels.names, result.channels.unbind(1), strict=True)) | result.maps
        classes = {"labels": result.labels, "logits" if step == 1 else "sampled": result.log_probs}
        return {name: maps[name] for name in model.map_names()} | classes

    predictions, resampled = [], []
    for index, (tile, channels) in enumerate(outputs):
        result = predict_tile(
            *tile, channels.logits, keep_labels=model.keep_labels and not index, keep_moments=True
        )
        entropies = (result.maps[name] for name in ("total", "aleatoric", "epistemic"))
        predictions.append(
            LabelledPrediction(result.log_probs[None], *entropies, result.labels, result.maps["confidence"])
        )
        resampled.append(channels.split(result.channels))
    prediction, maps = model.score(model.mix(*predictions), resampled, model.ready_scorers())
    return maps | dict(labels=prediction.labels, logits=prediction.log_probs[0])
