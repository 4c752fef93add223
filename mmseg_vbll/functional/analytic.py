"""The default estimator: a first-order series where the variances are small, and quadrature elsewhere."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mmseg_vbll.functional.logits import LogitDistribution
from mmseg_vbll.functional.numerics import maybe_compile, quick_exp
from mmseg_vbll.functional.quadrature import epistemic_entropy, predictive_probabilities

# The series holds up to this logit variance, and up to this Var Σ / E[Σ]².
SERIES_VARIANCE = 0.5
SERIES_RELATIVE_VARIANCE = 0.15
# Quadrature stores about 60 values for each logit. Chunks of this many logits roughly fit in the cache.
_QUADRATURE_LOGITS = {"cpu": 2**13, "other": 2**19}


class _Series(NamedTuple):
    """The results to first order in the variances, and the terms that decide whether they are accurate."""

    log_probs: Tensor
    epistemic: Tensor
    class_variance: Tensor
    variance: Tensor
    from_weights: Tensor
    relative_variance: Tensor


def _series(logits: LogitDistribution) -> _Series:
    # This runs on every logit of an image, so it works in place and makes as few passes as it can.
    noise_mean, relative_variance = logits.noise.mean(), logits.noise.relative_variance()
    from_weights = logits.variance_from_weights(noise_mean)
    variance = from_weights + noise_mean
    shift = logits.mean.softmax(1).sub_(0.5).mul_(variance)
    log_probs = (logits.mean - shift).log_softmax(1)
    probs = quick_exp(log_probs)
    # p(1 − p). For a class above 0.6, 1 − p is the others' sum, which stays accurate when p rounds to 1.
    top = (probs + 0.4).floor_()
    others = torch.addcmul(probs, probs, top, value=-1).sum(1, keepdim=True)
    class_variance = (1 - probs).lerp_(others, top).mul_(probs)

    reducible = torch.addcmul(from_weights, shift.square_(), relative_variance)
    damping = (variance * class_variance).add_(0.25)
    epistemic = reducible.mul_(class_variance).div_(damping).sum(1) / 8
    return _Series(log_probs, epistemic, class_variance, variance, from_weights, relative_variance)


def _error_ratio(variance: Tensor, from_weights: Tensor, relative_variance: Tensor) -> Tensor:
    """The series' estimated error for each logit, relative to what is allowed: above 1, it fails."""
    ratio = torch.maximum(variance / SERIES_VARIANCE, relative_variance / SERIES_RELATIVE_VARIANCE).square_()
    # The term for the variance of Σ has a relative error of about v, which matters where that term dominates.
    return torch.maximum(ratio, (variance**3).mul_(2 * relative_variance).div_(from_weights.clamp(min=1e-30)))


def _fails(series: _Series) -> Tensor:
    """Whether the series fails, for each pixel."""
    # Classes are weighted by p(1 − p), since a high variance does no harm in an improbable class.
    ratio = _error_ratio(series.variance, series.from_weights, series.relative_variance)
    return ~(ratio.sub_(1).mul_(series.class_variance).sum(1) < 0)


def _failing_pixels(series: _Series) -> Tensor:
    """The indices of the pixels where the series fails."""
    if _error_ratio(series.variance.amax(), series.from_weights.amin(), series.relative_variance.amax()) < 1:
        return series.epistemic.new_empty(0, 2, dtype=torch.long)
    return _fails(series).nonzero()


def _quadrature(logits: LogitDistribution) -> tuple[Tensor, Tensor]:
    probs = predictive_probabilities(logits)
    return probs.clamp(min=1e-36).log().log_softmax(1), epistemic_entropy(logits, probs)


def estimate_without_branches(logits: LogitDistribution) -> tuple[Tensor, Tensor]:
    """AnalyticEstimator's result for 1×K×P logits, without data-dependent control flow, for export."""
    series = _series(logits)
    fails = _fails(series)[0]
    # Two pixels are always included, since ONNX operators may refuse a size of 0 and broadcast a size of 1.
    failures = fails.nonzero()[:, 0]
    places = torch.cat([failures.new_zeros(2), failures])
    hard = _quadrature(logits.map(lambda moment: moment.gather(2, places.expand(*moment.shape[:2], -1))))

    def merged(by_series: Tensor, by_quadrature: Tensor) -> Tensor:
        index = places.expand_as(by_quadrature)
        return by_series.scatter(-1, index, torch.where(fails[places], by_quadrature, by_series.gather(-1, index)))

    return merged(series.log_probs, hard[0]), merged(series.epistemic, hard[1])


@dataclass(frozen=True)
class AnalyticEstimator:
    """A deterministic estimator. Each pixel takes the series or quadrature, independently of the others.

    Attributes:
        compiled: fuse the series with `torch.compile`.
    """

    compiled: bool = False

    @torch.no_grad()
    def __call__(self, logits: LogitDistribution) -> tuple[Tensor, Tensor]:
        """Log probabilities (N×K×P) and epistemic entropy (N×P) of an N×K×P distribution."""
        series = maybe_compile(_series, self.compiled)(logits)
        log_probs, epistemic, pixels = series.log_probs, series.epistemic, _failing_pixels(series)
        if len(pixels) == 0:
            return log_probs, epistemic
        budget = _QUADRATURE_LOGITS["cpu" if log_probs.is_cpu else "other"]
        for chunk in pixels.split(max(1, budget // log_probs.shape[1])):
            row, place = chunk.unbind(1)
            hard = logits.with_moments([moment[row, :, place].T[None].contiguous() for moment in logits.moments()])
            hard_log_probs, hard_epistemic = _quadrature(hard)
            log_probs[row, :, place], epistemic[row, place] = hard_log_probs[0].T, hard_epistemic[0]
        return log_probs, epistemic
