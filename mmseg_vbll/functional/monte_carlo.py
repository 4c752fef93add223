"""The reference estimator: the definitions of the entropies, by nested sampling."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mmseg_vbll.functional.logits import LogitDistribution
from mmseg_vbll.functional.numerics import entropy

_BLOCK = 256
_ELEMENTS = 2**20
_TAIL_SHIFT = 3.5


class _NormalScores:
    """A seeded stream of scrambled Sobol points, as standard normals. It does not use torch's global seed."""

    def __init__(self, groups: int, seed: int, like: Tensor) -> None:
        self._shape = (groups, 1, like.shape[1])
        self._engine = torch.quasirandom.SobolEngine(groups * like.shape[1], scramble=True, seed=seed)
        self._like = like

    def draw(self, count: int) -> tuple[Tensor, ...]:
        """One tensor for each group, count×1×K×1."""
        uniform = self._engine.draw(count, dtype=torch.float64).clamp(1e-9, 1 - 1e-9)
        return torch.special.ndtri(uniform).to(self._like).view(count, *self._shape, 1).unbind(1)

    def restart(self) -> None:
        self._engine.reset()


def _blocks(count: int) -> list[int]:
    return [min(_BLOCK, count - start) for start in range(0, count, _BLOCK)]


@dataclass(frozen=True)
class MonteCarloEstimator:
    """Slow, and exact in the limit. Memory does not grow with the number of samples.

    Every pixel gets the same draws, so a result does not depend on the batch around it.

    Attributes:
        outer_samples: draws of the weights and of Σ.
        inner_samples: draws of the logit noise for each of those.
        seed: chooses the draws.
    """

    outer_samples: int = 256
    inner_samples: int = 64
    seed: int = 0

    def __post_init__(self) -> None:
        if self.outer_samples < 2 or self.inner_samples < 1:
            raise ValueError(f"{self} needs at least 2 outer samples and 1 inner sample.")

    def __call__(self, logits: LogitDistribution) -> tuple[Tensor, Tensor]:
        """Log probabilities (N×K×P) and epistemic entropy (N×P) of an N×K×P distribution."""
        count, classes, _ = logits.mean.shape
        logits = logits.map(lambda moment: moment.transpose(0, 1).reshape(1, classes, -1))
        step = max(1, _ELEMENTS // (_BLOCK * classes))
        pieces = zip(*(moment.split(step, dim=2) for moment in logits.moments()), strict=True)
        chunks = [logits.with_moments(piece) for piece in pieces]
        log_probs = torch.cat([self._predictive(chunk) for chunk in chunks], dim=2)
        epistemic = torch.cat([self._epistemic(chunk) for chunk in chunks], dim=1)
        return log_probs.view(classes, count, -1).transpose(0, 1), epistemic.view(count, -1)

    def _predictive(self, logits: LogitDistribution) -> Tensor:
        # Joint draws: reusing the nested ones would leave only `inner_samples` distinct noise values.
        scores = _NormalScores(2, self.seed, logits.mean)
        count = self.outer_samples * self.inner_samples
        total = torch.zeros(logits.mean.shape, dtype=torch.float64)
        for block in _blocks(count):
            logit_score, noise_score = scores.draw(block)
            spread = logits.variance(logits.noise.quantile(noise_score)).sqrt()
            total += (logits.mean + spread * logit_score).softmax(2).sum(0).cpu()
        return _log(total / count).to(logits.mean.dtype).to(logits.mean.device)

    def _epistemic(self, logits: LogitDistribution) -> Tensor:
        outer = _NormalScores(3, self.seed + 1, logits.mean)
        inner = _NormalScores(1, self.seed + 2, logits.mean)
        # The result is a small difference of entropies, so it needs float64. MPS lacks that, so use the CPU.
        probs_sum = torch.zeros(logits.mean.shape, dtype=torch.float64)
        entropy_sum = torch.zeros_like(probs_sum[:, 0])
        weight_sum = probs_sum.new_zeros(())
        for block in _blocks(self.outer_samples):
            weight_score, noise_score, choice = outer.draw(block)
            weight = probs_sum.new_ones(block, 1)
            if logits.noise.is_random:
                noise_score, weight = _importance_sample_tail(noise_score, choice)
            noise_variance = logits.noise.quantile(noise_score)
            centre = logits.mean + logits.variance_from_weights(noise_variance).sqrt() * weight_score
            probs = self._average_over_noise(centre, noise_variance.sqrt(), inner)
            probs_sum += (weight[:, None] * probs).sum(0)
            entropy_sum += (weight * entropy(_log(probs))).sum(0)
            weight_sum += weight.sum()
        epistemic = entropy(_log(probs_sum / weight_sum)) - entropy_sum / weight_sum
        return epistemic.to(logits.mean.dtype).to(logits.mean.device)

    def _average_over_noise(self, centre: Tensor, spread: Tensor, scores: _NormalScores) -> Tensor:
        # Every outer draw sees the same noise. Fresh noise would be counted as epistemic.
        scores.restart()
        probs = torch.zeros_like(centre)
        for block in _blocks((self.inner_samples + 1) // 2):
            for score in scores.draw(block)[0]:
                # Antithetic pairs: a sample mean of 0.01 would move the logits more than a small Σ does.
                probs += (centre + spread * score).softmax(2) + (centre - spread * score).softmax(2)
        probs = probs.cpu().double()
        return (probs / probs.sum(2, keepdim=True))[:, 0]


def _importance_sample_tail(scores: Tensor, choice: Tensor) -> tuple[Tensor, Tensor]:
    """Shift about one class of each draw into Σ's upper tail. Returns the scores and importance weights.

    At ν = 2 and Ψ = 0.01, much of the epistemic entropy comes from values of Σ rarer than 1 in 10,000.
    """
    share = min(0.25, 1 / scores.shape[2])
    scores = scores + _TAIL_SHIFT * (torch.special.ndtr(choice) < share)
    density_ratio = 1 - share + share * (_TAIL_SHIFT * scores.cpu().double() - _TAIL_SHIFT**2 / 2).exp()
    return scores, 1 / density_ratio.prod(2)[:, 0]


def _log(probs: Tensor) -> Tensor:
    return probs.clamp(min=1e-45).log()
