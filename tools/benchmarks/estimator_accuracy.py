"""How far the default estimator is from nested Monte Carlo, over a grid of logit distributions."""

import argparse
import itertools
from collections.abc import Callable

import torch
from torch import Tensor
from tqdm import tqdm

from mmseg_vbll.functional import (
    InverseGammaNoise,
    LogitDistribution,
    LogNormalNoise,
    MonteCarloEstimator,
    PointNoise,
    predict,
)
from mmseg_vbll.functional.logits import Noise


def _inverse_gamma(shape: float) -> Callable[[Tensor], Noise]:
    return lambda mean: InverseGammaNoise(torch.full_like(mean[:1], shape), mean[:1] * (shape - 1))


def _log_normal(log_variance: float) -> Callable[[Tensor], Noise]:
    return lambda mean: LogNormalNoise(mean.log() - log_variance / 2, torch.full_like(mean, log_variance))


#: Each makes a noise model with a given E[Σ].
NOISES: dict[str, Callable[[Tensor], Noise]] = {
    "VBLL": lambda mean: PointNoise(mean[:1]),
    **{f"t, ν = {shape}": _inverse_gamma(shape) for shape in (2, 5, 20)},
    **{f"Het, b = {b}": _log_normal(b) for b in (0, 0.1, 1)},
}
# 0.6 is near the edge of the series.
STDS = (0.05, 0.6, 1.0, 3.0)
WEIGHT_VARIANCES = (0.001, 0.1, 5.0)
CLASSES = (2, 5, 19)


def make_logits(noise: str, std: float, q: float, classes: int, pixels: int) -> LogitDistribution:
    """Rows from contested to confident. Variances differ between classes by a factor of about 1.35."""
    generator = torch.Generator().manual_seed(0)
    mean, weight_jitter, noise_jitter = torch.randn(3, pixels, classes, generator=generator)
    noise_mean = std**2 / (1 + q)
    # VBLL's q is not scaled by Σ. This gives it the same share of the variance as in the others.
    weight_variance = (q * noise_mean if noise == "VBLL" else q) * (0.3 * weight_jitter).exp()
    return LogitDistribution(
        mean * torch.linspace(1, 6, pixels)[:, None],
        weight_variance,
        NOISES[noise](noise_mean * (0.3 * noise_jitter).exp()),
    )


def errors(logits: LogitDistribution, outer_samples: int) -> tuple[float, float]:
    """The mean total variation, and the relative L1 error of the epistemic entropy."""
    # Wide logit noise takes many inner draws to average out.
    reference = MonteCarloEstimator(outer_samples, 768 if logits.noise.mean().mean() > 2 else 96)
    ours, theirs = predict(logits), predict(logits, reference)
    variation = (ours.log_probs.exp() - theirs.log_probs.exp()).abs().sum(1).mean() / 2
    return float(variation), float((ours.epistemic - theirs.epistemic).abs().sum() / theirs.epistemic.sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pixels", type=int, default=32, help="for each setting")
    parser.add_argument("--outer-samples", type=int, default=4096)
    options = parser.parse_args()

    lines = ["| Noise | " + " | ".join(f"std {std:g}" for std in STDS) + " |", "|---" * (len(STDS) + 1) + "|"]
    for noise in tqdm(NOISES):
        cells = []
        for std in STDS:
            cases = (
                make_logits(noise, std, q, classes, options.pixels)
                for q, classes in itertools.product(WEIGHT_VARIANCES, CLASSES)
            )
            variation, epistemic = torch.tensor([errors(logits, options.outer_samples) for logits in cases]).amax(
                0
            )
            cells.append(f"{variation:.4f}, {epistemic:.1%}")
        lines.append(f"| {noise} | {' | '.join(cells)} |")
    print("Mean total variation, and relative L1 error of epistemic entropy: the worst over q and K.\n")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
