"""Reductions over a block's classes, and the functions that Triton's interpreter lacks."""

import triton
import triton.language as tl

from mmseg_vbll.functional import numerics, portable

_EXP_LIMIT = tl.constexpr(numerics.EXP_LIMIT)
_NDTRI = tl.constexpr(portable.NDTRI_COEFFICIENTS)


@triton.jit
def class_sum(values, real):
    return tl.sum(tl.where(real, values, 0.0), 1, keep_dims=True)


@triton.jit
def class_max(values, real):
    return tl.max(tl.where(real, values, float("-inf")), 1, keep_dims=True)


@triton.jit
def class_argmax(values, real):
    """A tie goes to the first class, and so does a row of NaN."""
    return tl.argmax(tl.where(real & (values == values), values, float("-inf")), 1, keep_dims=True)


@triton.jit
def class_index(values):
    return tl.arange(0, values.shape[1])[None, :]


@triton.jit
def softmax(values, real):
    powers = tl.exp(values - class_max(values, real))
    return powers / class_sum(powers, real)


@triton.jit
def log_softmax(values, real):
    gaps = values - class_max(values, real)
    return gaps - tl.log(class_sum(tl.exp(gaps), real))


@triton.jit
def logsumexp(values, real):
    top = class_max(values, real)
    return top + tl.log(class_sum(tl.exp(values - top), real))


@triton.jit
def clamp(x, low, high):
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def bounded_exp(x):
    capped = tl.minimum(x, _EXP_LIMIT)
    return tl.exp(capped) * (1 + (x - capped))


@triton.jit
def log1p(x):
    """The second term restores the rounding error of 1 + x."""
    whole = 1 + x
    return tl.log(whole) + (x - (whole - 1)) / whole


@triton.jit
def tanh(x):
    """Near 0 the exponential's form would cancel, so the series takes over."""
    square = x * x
    return tl.where(square < 0.01, x * (1 - square * (1 / 3 - square * (2 / 15))), 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def density_at_quantile(probability):
    """The standard normal density at Φ⁻¹(probability), by `portable.polynomial_ndtri`."""
    t = tl.sqrt(-2 * tl.log(tl.minimum(probability, 1 - probability)))
    u, correction = 1 / (t + 2), tl.zeros_like(t)
    for index in tl.static_range(len(_NDTRI.value)):
        correction = correction * u + _NDTRI[index]
    score = t - correction
    return tl.exp(-score * score / 2) * 0.3989422804014327
