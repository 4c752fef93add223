"""The variances of a block of logits, for each kind of noise.

`logits` is a tuple of blocks: μ, q, the mean and variance of log Σ, which only per-pixel noise has, and a pointer
to each class's row of `launch._noise_table`. NOISE is one of the three constants below.
"""

import triton
import triton.language as tl

from mmseg_vbll.functional.kernels.numerics import bounded_exp

#: Σ is fixed, is random and the same for all pixels, or is log-normal and differs between them.
FIXED, PER_CLASS, PER_PIXEL = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def noise_moments(logits, real, NOISE: tl.constexpr):
    """E[Σ] and Var Σ / E[Σ]²."""
    _, _, log_mean, log_variance, table = logits
    if NOISE == PER_PIXEL:
        return bounded_exp(log_mean + log_variance / 2), tl.exp(tl.minimum(log_variance, 20.0)) - 1
    else:
        return tl.load(table, real, 0.0), tl.load(table + 1, real, 0.0)


@triton.jit
def variances(logits, noise_variance, NOISE: tl.constexpr):
    """Given Σ: a logit's variance, and the part of it that more data would remove."""
    from_weights = logits[1] if NOISE == FIXED else logits[1] * noise_variance
    return from_weights + noise_variance, from_weights


@triton.jit
def at_node(logits, rule, node, real, NOISE: tl.constexpr):
    """A quadrature node's weight, and `variances` with Σ at that node. `rule` points to `launch._rule`."""
    _, _, log_mean, log_variance, table = logits
    if NOISE == PER_PIXEL:
        noise_variance = bounded_exp(
            log_mean + tl.sqrt(tl.maximum(log_variance, 1e-12)) * tl.load(rule + 2 * node)
        )
    else:
        noise_variance = tl.load(table + 2 + node, real, 0.0)
    variance, from_weights = variances(logits, noise_variance, NOISE)
    return tl.load(rule + 2 * node + 1), variance, from_weights
