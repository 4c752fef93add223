"""The two kernels: one summarises a feature map's cells, and one resamples cells to pixels and makes their maps.

Cells have their channels last, so that a block's classes lie side by side in memory. K is the number of classes.
"""

import triton
import triton.language as tl

from mmseg_vbll.functional import cell_summary, numerics
from mmseg_vbll.functional.kernels.analytic import estimate
from mmseg_vbll.functional.kernels.logits import PER_PIXEL, noise_moments, variances
from mmseg_vbll.functional.kernels.numerics import (
    clamp,
    class_argmax,
    class_index,
    class_max,
    class_sum,
    logsumexp,
    softmax,
)

_BITS, _LEAST_LOG_PROB = tl.constexpr(numerics.LOG2_E), tl.constexpr(cell_summary.LEAST_LOG_PROB)
_MAX_VARIANCE = tl.constexpr(cell_summary.MAX_VARIANCE)
_MAX_RELATIVE_VARIANCE = tl.constexpr(cell_summary.MAX_RELATIVE_VARIANCE)


@triton.jit
def _series_epistemic(powers, normaliser, shift, from_weights, variance, relative_variance, real):
    reducible = from_weights + shift * shift * (relative_variance / (_BITS * _BITS))
    terms = class_sum(reducible * powers * (normaliser - powers), real)
    return terms / ((normaliser - 1) * variance * (8 / _BITS) + 2 * normaliser * normaliser)


# Sizes are not specialised, so that no new image compiles a kernel again.
@triton.jit(do_not_specialize=["count"])
def summarise_cells(
    means, weight_variances, log_means, log_variances, noise, rule, log_hazards, summary, count,
    K: tl.constexpr, PADDED_K: tl.constexpr, NOISE: tl.constexpr, NOISE_ROW: tl.constexpr, B: tl.constexpr,
):  # fmt: skip
    """`cell_summary.summarise`, from moments of count×K each to the count×(4K + 4) fields of a CellSummary."""
    cell, k = tl.program_id(0).to(tl.int64) * B + tl.arange(0, B)[:, None], tl.arange(0, PADDED_K)[None, :]
    inside, real, at = cell < count, k < K, cell * K + k
    used = inside & real
    mean, q = tl.load(means + at, used, 0.0), tl.load(weight_variances + at, used, 0.0)
    log_mean, log_variance = mean, q
    if NOISE == PER_PIXEL:
        log_mean, log_variance = tl.load(log_means + at, used, 0.0), tl.load(log_variances + at, used, 0.0)
    logits = mean, q, log_mean, log_variance, noise + k * NOISE_ROW
    log_probs, epistemic = estimate(logits, rule, log_hazards, real, inside, NOISE)

    noise_mean, relative = noise_moments(logits, real, NOISE)
    variance, from_weights = variances(logits, noise_mean, NOISE)
    variance = tl.minimum(variance, _MAX_VARIANCE, tl.PropagateNan.ALL) * _BITS
    shift = (softmax(mean, real) - 0.5) * variance
    corrected = shift + (log_probs + logsumexp(mean - shift / _BITS, real)) * _BITS
    corrected = tl.where(log_probs > _LEAST_LOG_PROB, corrected, mean * _BITS)

    powers = tl.exp(log_probs - class_max(log_probs, real))
    normaliser = class_sum(powers, real)
    typical = class_sum(powers * variance, real) / normaliser
    relative = class_sum(powers * tl.minimum(relative, _MAX_RELATIVE_VARIANCE), real) / normaliser
    series = _series_epistemic(powers, normaliser, shift, from_weights, typical, relative, real)

    out = summary + cell * (4 * K + 4)
    tl.store(out + k, mean, used)
    tl.store(out + K + k, corrected, used)
    tl.store(out + 2 * K + k, variance, used)
    tl.store(out + 3 * K + k, from_weights, used)
    tl.store(out + 4 * K, typical, inside)
    tl.store(out + 4 * K + 1, relative, inside)
    tl.store(out + 4 * K + 2, tl.log(clamp((epistemic + 1e-7) / (series + 1e-7), 1e-6, 1.0)), inside)
    tl.store(out + 4 * K + 3, tl.maximum(epistemic - series, 0.0), inside)


@triton.jit
def _column(block, index):
    return class_sum(block, class_index(block) == index)


@triton.jit
def _from_summary(mean, corrected, variance, from_weights, others, real):
    """Log probabilities and epistemic entropy, as `cell_summary._pixels` has them."""
    shift = (softmax(mean, real) - 0.5) * variance
    gaps = corrected - shift
    gaps -= class_max(gaps, real)
    powers = tl.exp2(gaps)
    normaliser = class_sum(powers, real)
    typical, relative = _column(others, 0), _column(others, 1)
    log_shrinkage, excess = _column(others, 2), _column(others, 3)
    series = _series_epistemic(powers, normaliser, shift, from_weights, typical, relative, real)
    return gaps / _BITS - tl.log(normaliser), excess + series * tl.exp(log_shrinkage)


@triton.jit
def _swap_to_top(log_probs, holder, chosen):
    """Swap the largest probability, which is `holder`'s, with that of `chosen`. A tie goes to `chosen` too."""
    k, largest = class_index(log_probs), _column(log_probs, holder)
    demoted = tl.minimum(_column(log_probs, chosen), largest - tl.maximum(tl.abs(largest), 1e-30) * 2.0**-22)
    return tl.where(k == chosen, largest, tl.where(k == holder, demoted, log_probs))


@triton.jit
def _floored_log(x):
    return tl.log(tl.maximum(x, 1e-20))


@triton.jit
def _widened(total, log_spread, factor):
    """`width.widened`. A GPU's division is approximate, and could take the share past 1."""
    return total * tl.minimum(tl.sigmoid(tl.log(factor) + log_spread / 2 - _floored_log(total) / 3), 1.0)


@triton.jit
def _unknown(score, segments, SEGMENTS: tl.constexpr):
    """The piecewise linear scale of `unknown`. `segments` has each one's start, length and slope."""
    unknown = tl.zeros_like(score)
    for index in tl.static_range(SEGMENTS):
        segment = segments + 3 * index
        excess = tl.clamp(score - tl.load(segment), 0.0, tl.load(segment + 1), tl.PropagateNan.ALL)
        unknown += excess * tl.load(segment + 2)
    return unknown


@triton.jit(
    do_not_specialize=["cells", "rows", "height", "width", "cells_across", "row_taps", "column_taps", "step"]
)
def predict_pixels(
    cells, rows, columns, noise, rule, log_hazards, factor, terms, segments, stack, maps, labels, log_probs_out,
    height, width, cells_across, row_taps, column_taps, step,
    K: tl.constexpr, PADDED_K: tl.constexpr, NOISE: tl.constexpr, NOISE_ROW: tl.constexpr, B: tl.constexpr,
    C: tl.constexpr, OTHERS: tl.constexpr, FIRST_KEPT: tl.constexpr, SEGMENTS: tl.constexpr,
    LOG_VARIANCE: tl.constexpr, SUMMARY: tl.constexpr, KEEP_LABELS: tl.constexpr,
):  # fmt: skip
    """Predict B pixels of one row. `launch.predict_tile` describes the arguments.

    A cell's C channels are two or four moments of K each, and then at most OTHERS single values.
    """
    MOMENTS: tl.constexpr = 4 if SUMMARY or NOISE == PER_PIXEL else 2
    y, block = tl.program_id(0) // tl.cdiv(width, B), tl.program_id(0) % tl.cdiv(width, B)
    x, k = block * B + tl.arange(0, B)[:, None], tl.arange(0, PADDED_K)[None, :]
    other = MOMENTS * K + tl.arange(0, OTHERS)[None, :]
    inside, real = x < width, k < K

    # Resample. The moments after the mean are those of a CellSummary, or of a LogitDistribution.
    mean, others = tl.zeros([B, PADDED_K], tl.float32), tl.zeros([B, OTHERS], tl.float32)
    second, third, fourth = mean, mean, mean
    for i in range(row_taps):
        row_tap = rows + 2 * (y * row_taps + i)
        line, row_weight = cells + tl.load(row_tap).to(tl.int64) * cells_across * C, tl.load(row_tap + 1)
        if row_weight != 0:
            for j in range(column_taps):
                tap = columns + 2 * (x * column_taps + j)
                cell, weight = line + tl.load(tap, inside, 0.0).to(tl.int32) * C, tl.load(tap + 1, inside, 0.0)
                used = weight != 0
                weight *= row_weight
                mean += weight * tl.load(cell + k, used & real, 0.0)
                second += weight * tl.load(cell + K + k, used & real, 0.0)
                if MOMENTS == 4:
                    third += weight * tl.load(cell + 2 * K + k, used & real, 0.0)
                    fourth += weight * tl.load(cell + 3 * K + k, used & real, 0.0)
                others += weight * tl.load(cell + other, used & (other < C), 0.0)

    # Keep the channels from FIRST_KEPT on.
    pixel, pixels = y * width + x, height.to(tl.int64) * width
    tl.store(stack + (other - FIRST_KEPT) * pixels + pixel, others, inside & (other >= FIRST_KEPT) & (other < C))
    if FIRST_KEPT == 0:
        moments = mean, second, third, fourth
        for index in tl.static_range(MOMENTS):
            tl.store(stack + (index * K + k) * pixels + pixel, moments[index], inside & real)

    if SUMMARY:
        log_probs, epistemic = _from_summary(mean, second, third, fourth, others, real)
    else:
        logits = mean, second, third, fourth, noise + k * NOISE_ROW
        log_probs, epistemic = estimate(logits, rule, log_hazards, real, inside, NOISE)
    probs, label = tl.exp(log_probs), class_argmax(log_probs, real)
    total = tl.abs(class_sum(probs * log_probs, real))
    epistemic = tl.clamp(epistemic, 0.0, total, tl.PropagateNan.ALL)
    if KEEP_LABELS:
        holder, label = label, class_argmax(mean, real)
        log_probs = _swap_to_top(log_probs, holder, label)

    max_logit = class_max(mean, real)
    if terms is not None:
        score = class_sum(others * tl.load(terms + 2 + other - MOMENTS * K, other < C, 0.0), other < C)
        score += tl.load(terms) * total - tl.load(terms + 1) * max_logit
        tl.store(maps + 5 * pixels + pixel, _unknown(score, segments, SEGMENTS), inside)
    if factor is not None:
        if LOG_VARIANCE is None:
            log_spread = _floored_log(epistemic) - _floored_log(total - epistemic)
        else:
            log_spread = class_sum(others, other == LOG_VARIANCE)
        epistemic = _widened(total, log_spread, tl.load(factor))

    tl.store(maps + pixel, total, inside)
    tl.store(maps + pixels + pixel, total - epistemic, inside)
    tl.store(maps + 2 * pixels + pixel, epistemic, inside)
    tl.store(maps + 3 * pixels + pixel, class_max(probs, real), inside)
    tl.store(maps + 4 * pixels + pixel, max_logit, inside)
    tl.store(labels + pixel, label, inside)
    if y % step == 0:
        across = tl.cdiv(width, step)
        at = (k.to(tl.int64) * tl.cdiv(height, step) + y // step) * across + x // step
        tl.store(log_probs_out + at, log_probs, inside & real & (x % step == 0))
