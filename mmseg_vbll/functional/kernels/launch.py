"""Call the kernels with float32 tensors. Their constants stay on the device, so that the host never waits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from mmseg_vbll.functional import quadrature
from mmseg_vbll.functional.cell_summary import CellSummary
from mmseg_vbll.functional.kernels import stages
from mmseg_vbll.functional.kernels.logits import FIXED, PER_CLASS, PER_PIXEL
from mmseg_vbll.functional.logits import LogitDistribution, Noise
from mmseg_vbll.functional.numerics import constant, hermite_rule

# Logits in one program. Quadrature spreads them over four warps, since it needs many registers for each. The
# pixels of a summary take one warp, so that their sums over the classes need no barrier.
_PROGRAM_LOGITS = 256
_MAPS = ("total", "aleatoric", "epistemic", "confidence", "max_logit", "unknown")


class UnknownScale(NamedTuple):
    """How to compute `unknown`.

    Attributes:
        terms: the weights of total entropy, of minus the largest mean logit, and of each map among the channels.
        segments: the start, length and slope of each linear piece, from the terms' sum to the map.
    """

    terms: tuple[float, ...]
    segments: tuple[tuple[float, float, float], ...]


class TileResult(NamedTuple):
    """`maps` and `labels` are 1×H×W, `log_probs` is K×H/step×W/step, and `channels` are 1×…×H×W."""

    maps: dict[str, Tensor]
    labels: Tensor
    log_probs: Tensor
    channels: Tensor


def _rule(is_random: bool) -> tuple[tuple[float, float], ...]:
    """The normal score and the weight of each value of Σ, in the order that `kernels.quadrature` reads them."""
    counts = (quadrature.PROBABILITY_NODES, quadrature.INFORMATION_NODES) if is_random else (1, 1)
    nodes = [node for count in counts for node in zip(*hermite_rule(count), strict=True)]
    return *nodes, (-quadrature.REST_SCORE, 0.5), (quadrature.REST_SCORE, 0.5)


def _noise_table(noise: Noise, scores: Tensor, classes: int) -> Tensor:
    """A row for each class: E[Σ], Var Σ / E[Σ]², and Σ at each score."""
    mean = noise.mean()
    parts = mean, noise.relative_variance(), noise.quantile(scores.view(-1, *[1] * (mean.ndim - 1)))
    return torch.cat([part.flatten(1).T.expand(classes, -1) for part in parts], dim=1)


def _shared_arguments(logits: LogitDistribution | CellSummary, like: Tensor) -> dict[str, Any]:
    classes = logits.mean.shape[1]
    padded = triton.next_power_of_2(classes)
    block = dict(K=classes, PADDED_K=padded, B=max(1, _PROGRAM_LOGITS // padded))
    if isinstance(logits, CellSummary):
        unused = dict.fromkeys(("noise", "rule", "log_hazards", "NOISE", "NOISE_ROW"))
        return dict(**block, **unused, num_warps=min(triton.cdiv(padded, _PROGRAM_LOGITS), 16))
    noise = logits.noise
    rule = constant(_rule(noise.is_random), like)
    # Per-pixel noise reads no table.
    table = rule if noise.pixel_fields else _noise_table(noise, rule[:, 0], classes)
    return dict(
        noise=table,
        rule=rule,
        log_hazards=quadrature.log_hazard_table(like.device, like.dtype),
        NOISE=(PER_PIXEL if noise.pixel_fields else PER_CLASS if noise.is_random else FIXED).value,
        NOISE_ROW=table.shape[1],
        **block,
    )


def summarise(logits: LogitDistribution) -> CellSummary:
    """`cell_summary.summarise` with the analytic estimator. The results have their channels last in memory."""
    moments: Sequence[Tensor | None] = [moment.movedim(1, -1).contiguous() for moment in logits.moments()]
    count, classes, *size = logits.mean.shape
    summary = logits.mean.new_empty(count, *size, 4 * classes + 4)
    cells, shared = summary.shape[:-1].numel(), _shared_arguments(logits, summary)
    with torch.cuda.device_of(summary):
        stages.summarise_cells[triton.cdiv(cells, shared["B"]),](
            *[*moments, None, None][:4], summary=summary, count=cells, **shared
        )
    return CellSummary(*summary.movedim(-1, 1).split([classes] * 4 + [1] * 4, dim=1))


def predict_tile(
    cells: Tensor,
    rows: Tensor,
    columns: Tensor,
    logits: LogitDistribution | CellSummary,
    *,
    keep_labels: bool = False,
    keep_moments: bool = False,
    step: int = 1,
    factor: Tensor | None = None,
    log_variance: int | None = None,
    unknown: UnknownScale | None = None,
) -> TileResult:
    """Resample cells to H×W pixels, and predict there with the analytic estimator.

    Args:
        cells: h×w×C and contiguous. The channels are the moments of `logits`, and then any maps.
        rows: H×taps×2: for each row of pixels, the index and the weight of each row of cells that it reads.
        columns: the same for the columns.
        logits: supplies the channels of each moment, and the noise that all pixels share.
        keep_labels: the class with the largest mean wins.
        keep_moments: return all the resampled channels, and not just the maps.
        step: return the log probabilities of every so many rows and columns.
        factor: the posterior's width, if any.
        log_variance: which of the maps is the `log_variance` of `width.widened`, if any.
        unknown: without it there is no such map.
    """
    height, width, channels = len(rows), len(columns), cells.shape[2]
    sizes, shared = [moment.shape[1] for moment in logits.moments()], _shared_arguments(logits, cells)
    first_kept, first_other = 0 if keep_moments else sum(sizes), sum(sizes[:4])
    names = _MAPS if unknown else _MAPS[:-1]
    stack, maps = (cells.new_empty(count, height, width) for count in (channels - first_kept, len(names)))
    labels = cells.new_empty(1, height, width, dtype=torch.long)
    log_probs = cells.new_empty(sizes[0], triton.cdiv(height, step), triton.cdiv(width, step))
    # A summary's single values come before the maps, and are no terms.
    terms = unknown and (*unknown.terms[:2], *[0.0] * len(sizes[4:]), *unknown.terms[2:])
    with torch.cuda.device_of(cells):
        stages.predict_pixels[height * triton.cdiv(width, shared["B"]),](
            cells,
            rows,
            columns,
            factor=factor,
            terms=terms and constant(terms, cells),
            segments=unknown and constant(unknown.segments, cells),
            stack=stack,
            maps=maps,
            labels=labels,
            log_probs_out=log_probs,
            height=height,
            width=width,
            cells_across=cells.shape[1],
            row_taps=rows.shape[1],
            column_taps=columns.shape[1],
            step=step,
            C=channels,
            OTHERS=triton.next_power_of_2(max(channels - first_other, 1)),
            FIRST_KEPT=first_kept,
            SEGMENTS=unknown and len(unknown.segments),
            LOG_VARIANCE=None if log_variance is None else sum(sizes) + log_variance,
            SUMMARY=isinstance(logits, CellSummary),
            KEEP_LABELS=keep_labels,
            **shared,
        )
    return TileResult(dict(zip(names, maps.split(1), strict=True)), labels, log_probs, stack[None])
