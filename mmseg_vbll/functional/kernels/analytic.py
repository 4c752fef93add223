"""`functional.analytic` for a block. The choice of quadrature is made on the device, so the host never waits."""

import triton
import triton.language as tl

from mmseg_vbll.functional import analytic
from mmseg_vbll.functional.kernels.logits import noise_moments, variances
from mmseg_vbll.functional.kernels.numerics import class_max, class_sum, log_softmax, softmax
from mmseg_vbll.functional.kernels.quadrature import epistemic_entropy, predictive_probabilities

_SERIES_VARIANCE = tl.constexpr(analytic.SERIES_VARIANCE)
_SERIES_RELATIVE_VARIANCE = tl.constexpr(analytic.SERIES_RELATIVE_VARIANCE)


@triton.jit
def estimate(logits, rule, log_hazards, real, inside, NOISE: tl.constexpr):
    """Log probabilities (B×classes) and epistemic entropy (B×1). `inside` is False past the last place."""
    noise_mean, relative_variance = noise_moments(logits, real, NOISE)
    variance, from_weights = variances(logits, noise_mean, NOISE)
    shift = (softmax(logits[0], real) - 0.5) * variance
    log_probs = log_softmax(logits[0] - shift, real)
    probs = tl.exp(log_probs)
    is_top = probs >= 0.6
    class_variance = probs * tl.where(is_top, class_sum(probs, real & ~is_top), 1 - probs)
    reducible = from_weights + shift * shift * relative_variance
    epistemic = class_sum(reducible * class_variance / (variance * class_variance + 0.25), real) / 8

    ratio = tl.maximum(variance / _SERIES_VARIANCE, relative_variance / _SERIES_RELATIVE_VARIANCE)
    cube = variance * variance * variance
    ratio = tl.maximum(ratio * ratio, cube * 2 * relative_variance / tl.maximum(from_weights, 1e-30))
    holds = (class_max(ratio, real) < 1) | (class_sum((ratio - 1) * class_variance, real) < 0)
    # A GPU's `maximum` drops a NaN, so quadrature would hide one. The series keeps it.
    fails = inside & ~holds & (class_sum(probs, real) > 0)
    if tl.max(fails.to(tl.int32)) > 0:
        probs = predictive_probabilities(logits, rule, log_hazards, real, NOISE)
        log_probs = tl.where(fails, log_softmax(tl.log(tl.maximum(probs, 1e-36)), real), log_probs)
        epistemic = tl.where(fails, epistemic_entropy(logits, probs, rule, real, NOISE), epistemic)
    return log_probs, epistemic
